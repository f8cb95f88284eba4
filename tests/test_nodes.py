"""The nodes' contracts, without a host. test_comfyui.py runs them in a real one."""

import importlib
import sys
from unittest.mock import MagicMock

import pytest
from kit import IMAGE, write

from tagloom.engine.settings import TrainSettings, schema

# Saved workflows hold widget values by position. Append to these lists; never reorder them.
INPUTS = {
    "Load Captions": "folder shuffle_seed skip_bad_files caption_encoding caption_separator",
    "Shuffle Tags": "captions keep_tags",
    "Weighted Shuffle": "captions",
    "Token Truncate": "captions max_tokens truncate balanced_order",
    "Caption Variants": "captions one_line wildcards",
    "Tag Rules": "captions trigger remove_tags rename_tags tag_weights underscores_to_spaces",
    "Tag Dropout": "captions tag_dropout",
    "Caption Dropout": "captions caption_dropout",
    "Train Step": "captions checkpoint mode steps name settings state",
    "Train Settings": "resolution batch_size learning_rate rank alpha train_text_encoder clip_skip prediction "
    "warmup_steps weight_decay max_grad_norm gradient_checkpointing device precision save_every keep_states "
    "log_captions",
}


@pytest.fixture
def nodes(monkeypatch):
    for name in ("folder_paths", "comfy", "comfy.utils", "server"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    pack = importlib.import_module("tagloom")
    return {name: pack.NODE_CLASS_MAPPINGS[node_id] for node_id, name in pack.NODE_DISPLAY_NAME_MAPPINGS.items()}


def inputs(node):
    declared = node.INPUT_TYPES()
    return declared["required"] | declared.get("optional", {})


def run(node, **values):
    defaults = {name: options["default"] for name, (_, options) in inputs(node).items() if "default" in options}
    return getattr(node(), node.FUNCTION)(**defaults | values)


def test_names_and_input_order_are_pinned(nodes):
    assert {name: " ".join(inputs(node)) for name, node in nodes.items()} == INPUTS


def test_the_chain_draws_what_the_command_line_draws(nodes, tagloom, data):
    captions, _ = run(nodes["Load Captions"], folder=str(data), shuffle_seed=3)
    captions, _ = run(nodes["Shuffle Tags"], captions=captions, keep_tags=1)
    captions, _ = run(nodes["Weighted Shuffle"], captions=captions)
    captions, preview = run(nodes["Token Truncate"], captions=captions, max_tokens=9)
    flags = ["--seed", 3, "--shuffle_tags", "--keep_tags", 1, "--max_tokens", 9, "--epochs", 3]
    expected = tagloom("captions", data, "--json", *flags)
    assert [draw.to_json() for draw in captions.preview(0, 3)] == expected.out.splitlines()
    assert expected.records[24]["caption"] in preview


def test_untouched_settings_are_the_defaults_and_none_is_missing(nodes):
    assert TrainSettings(**run(nodes["Train Settings"])[0]) == TrainSettings()
    assert set(schema(TrainSettings)) - set(inputs(nodes["Train Settings"])) == {"model", "mode", "steps", "epochs"}


def test_load_captions_notices_changed_files(nodes, tmp_path):
    stamps = []
    for files in ({"a.png": IMAGE}, {}, {"a.txt": "new"}, {"a.txt": "edited"}):
        stamps.append(nodes["Load Captions"].IS_CHANGED(folder=str(write(tmp_path, files))))
    assert stamps[0] == stamps[1]
    assert len(set(stamps)) == 3
