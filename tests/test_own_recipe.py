"""A file that Tagloom trained, read as a recipe."""

import json
from unittest.mock import Mock

import pytest
import torch
from kit import make_job, make_run, same_tensors, train_here, write
from safetensors.torch import load_file, save_file
from test_every_setting import FILES, NEEDING, SHOWING

from tagloom.engine.errors import TagloomError
from tagloom.engine.importers.reading import read_recipe
from tagloom.engine.settings import SETTINGS
from tagloom.engine.settings.optimizers import OPTIMIZERS, read_arguments
from tagloom.engine.training.outputs.metadata import describe_training
from tagloom.engine.weights.header import read_header

LEFT_OUT = {
    "paths": "data regularisation_data model vae_file text_encoder_file clip_file initial_lora",
    "the user's words": "trigger remove_tags rename_tags tag_weights sample_prompts sample_negative",
    "one dataset's": "caption_encoding caption_separator caption_extension skip_bad_files regularisation_weight",
    "one model's": "tokenizer",
    "one computer's": "device precision gradient_checkpointing autotune cuda_graphs compile base_8bit int8_products "
    "blocks_to_swap processes shard tensorboard",
    "one recipe's": "not_honoured accept_recipe",
}
LEFT_OUT_NAMES = " ".join(LEFT_OUT.values()).split()
OF_FLUX = {"timestep_sampling": ("uniform", {}), "timestep_shift": (2, {}), "sigmoid_scale": (2, {})}
OTHERS = {"balance_folders": (True, {}), "min_bucket_side": (32, {}), "max_bucket_side": (128, {})}
OTHERS |= {"repeats": (2, {}), "epochs": (2, {"steps": None}), "batch_size": (2, {}), "log_captions": (True, {})}
CARRIED = {name: case for name, case in (NEEDING | SHOWING | OF_FLUX | OTHERS).items() if name not in LEFT_OUT_NAMES}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return write(tmp_path_factory.mktemp("secret"), FILES)


def as_recipe(folder, metadata):
    save_file({"weight": torch.zeros(1)}, folder / "a.safetensors", metadata)
    return read_recipe(folder / "a.safetensors")


def described(job):
    """Its metadata, without the time that loading a model takes."""
    predictor = Mock(hardware=Mock(precision="fp32"))
    predictor.adapter.metadata.return_value = {}
    predictor.model.metadata.return_value = {"ss_base_model_version": job.checkpoint.family}
    return describe_training("a", job, predictor, job.last_step)


def test_every_setting_is_carried_or_knowingly_left_out():
    assert sorted([*CARRIED, *LEFT_OUT_NAMES]) == sorted(SETTINGS)


@pytest.mark.parametrize("name", CARRIED)
def test_the_setting_comes_back(tmp_path, pictures, models, flux_folder, name):
    value, beside = CARRIED[name]
    assert value != SETTINGS[name].default
    job = make_job(pictures, flux_folder if name in OF_FLUX else models["sd15"], **beside | {name: value})
    imported = as_recipe(tmp_path, described(job))
    assert imported.settings.get(name) == value
    assert imported.not_honoured == []
    assert not imported.settings.keys() & set(LEFT_OUT_NAMES)


def test_training_from_the_file_gives_the_same_weights(tmp_path, data, models):
    pytest.importorskip("prodigyopt")
    settings = {"preset": "style", "optimizer": "prodigy", "learning_rate": None, "ema_decay": 0.5, "seed": 7}
    settings |= {"text_encoder_steps": 1, "schedule": "cosine", "warmup_steps": 1, "tag_dropout": 0.3}
    first = train_here(make_run(tmp_path / "first", data, models["sd15"], **settings))
    recipe = read_recipe(first.result).values()
    second = train_here(make_run(tmp_path / "second", data, models["sd15"], **recipe))
    assert same_tensors(load_file(first.result), load_file(second.result))
    assert "use_bias_correction=True" in read_header(first.result).metadata["ss_optimizer"]
    longer = make_job(data, models["sd15"], **recipe | {"steps": 100, "sample_prompts": "a cat"}).settings
    assert (longer.total_steps, longer.save_every, longer.samples) == (100, 10, True)


def test_no_path_and_none_of_the_users_words_are_published(pictures, models):
    words = dict.fromkeys(("trigger", "remove_tags", "sample_prompts", "sample_negative"), "secret")
    words |= {"rename_tags": "secret -> x", "tag_weights": "secret: 2", "not_honoured": "secret"}
    job = make_job(pictures, models["sd15"], accept_recipe=True, metadata_tags=False, **words)
    published = json.dumps(described(job))
    assert "secret" not in published
    assert models["sd15"].parent.name not in published


def test_several_cards_come_back_as_one_with_the_same_batch(tmp_path, data, models):
    job = make_job(data, models["sd15"], processes=2, accumulation=3)
    assert as_recipe(tmp_path, described(job)).settings["accumulation"] == 6


@pytest.mark.parametrize("optimizer", ["prodigy", "dadapt_adam", "adafactor"])
def test_a_file_with_only_kohyas_keys_keeps_taglooms_own_arguments(tmp_path, optimizer):
    metadata = {"ss_training_comment": "Trained with Tagloom", "ss_optimizer": f"{optimizer}(weight_decay=0.01)"}
    imported = as_recipe(tmp_path, metadata | {"ss_learning_rate": "1.0", "ss_network_dim": "4"})
    arguments = read_arguments(imported.settings["optimizer_args"], optimizer)
    assert arguments
    assert arguments.items() <= OPTIMIZERS[optimizer].arguments.items()


@pytest.mark.parametrize("version", ["flux1", "z_image"])
def test_a_file_with_only_kohyas_keys_keeps_taglooms_timesteps_and_layers(tmp_path, version):
    metadata = {"ss_training_comment": "Trained with Tagloom", "ss_base_model_version": version}
    imported = as_recipe(tmp_path, metadata | {"ss_learning_rate": "1e-4", "ss_network_dim": "4"})
    assert not imported.settings.keys() & {"timestep_sampling", "timestep_shift", "layers"}
    assert imported.not_honoured == []


def test_a_strangers_file_sets_no_path_and_names_what_is_unknown(tmp_path):
    stored = {"rank": 8, "data": "elsewhere", "of_a_later_version": 3, "alpha": "much"}
    imported = as_recipe(tmp_path, {"ss_learning_rate": "1", "tagloom_settings": json.dumps(stored)})
    assert (imported.settings, imported.not_honoured) == ({"rank": 8}, ["alpha", "data", "of_a_later_version"])
    with pytest.raises(TagloomError, match="damaged"):
        as_recipe(tmp_path, {"ss_learning_rate": "1", "tagloom_settings": "[1"})
