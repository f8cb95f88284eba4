"""What the front ends say of the host's files that they do not take for a model's parts."""

import shutil
from unittest.mock import Mock

import pytest
from flow_files import separate_files
from test_nodes import call, nodes, run  # noqa: F401

from tagloom.ui.host import Host
from tagloom.ui.library import Library

NOTE = "Passed over sd3_vae.safetensors: it fits, but is not named like the FLUX.1 VAE"


@pytest.fixture
def listed(tmp_path, flux_folder):
    files = separate_files("flux", flux_folder, tmp_path)
    names = {"base": "model", "t5": "text_encoder_file", "clip_l": "clip_file", "ae": "vae_file", "sd3_vae": "vae_file"}
    return {name: str(shutil.copy(files[part], tmp_path / f"{name}.safetensors")) for name, part in names.items()}


def test_the_tab_names_them_when_a_run_starts(tmp_path, data, listed):
    host = Host(str(tmp_path / "runs"))
    host.part_files = lambda: listed
    values = {"data": str(data), "model": listed["base"], "name": "a", "steps": 1, "resolution": 128}
    assert NOTE in Library(host).create_run(values, Mock())[1]


def test_train_step_names_them(nodes, monkeypatch, data, listed):  # noqa: F811
    from tagloom.nodes import training

    monkeypatch.setattr(training, "checkpoint_path", listed.get)
    monkeypatch.setattr(training, "part_paths", listed.values)
    monkeypatch.setattr("tagloom.engine.runs.advice.describe_plan", lambda job, watch: [])
    captions = run(nodes["Load Captions"], folder=str(data))[0]
    answer = call(nodes["Train Step"], captions=captions, checkpoint="base", mode="lora", action="plan")
    assert NOTE in answer["ui"]["tagloom"][0]["text"]
