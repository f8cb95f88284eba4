"""What a key means in its own trainer. docs/correctness.md names the versions that were read."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from kit import blank_configs, make_run, train_here, write, write_blank_model
from safetensors.torch import load_file, save_file

from tagloom.engine.errors import TagloomError
from tagloom.engine.importers.reading import read_recipe
from tagloom.engine.model_files.finder import find_checkpoint
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.objectives import make_objective

LORA = {"network_module": "networks.lora", "network_dim": 8, "learning_rate": 1e-4, "optimizer_type": "AdamW"}
FLUX = LORA | {"network_module": "networks.lora_flux", "model_prediction_type": "raw", "guidance_scale": 1}
FULL = {"learning_rate": 1e-5, "optimizer_type": "AdamW", "max_train_steps": 100}
LORA_TAB = {"LoRA_type": "Standard", "network_dim": 8, "learning_rate": 1e-4, "optimizer": "AdamW"}
DREAMBOOTH_TAB = {"max_resolution": "512,512", "learning_rate": 1e-5, "optimizer": "AdamW", "train_batch_size": 1}
ONE_FLUX = {"training_method": "LORA", "model_type": "FLUX_DEV_1", "lora_rank": 8}
ONE_FLUX |= {"text_encoder": {"train": False}, "text_encoder_2": {"train": False}}
ONE_SDXL = {"training_method": "LORA", "model_type": "STABLE_DIFFUSION_XL_10_BASE", "lora_rank": 8}
ANIMA = LORA | {"network_module": "networks.lora_anima", "network_train_unet_only": True}
TE = "train_text_encoder"
STOP = "stop_text_encoder_training"


def toolkit(arch="zimage", network=None, dataset=None, **train):
    process = {"type": "diffusion_trainer", "model": {"arch": arch}, "train": train, "save": {"save_every": 200}}
    process["network"] = {"type": "lora", "linear": 4} | (network or {})
    process["datasets"] = [{"folder_path": "pictures"} | (dataset or {})]
    return {"job": "extension", "config": {"process": [process]}}


def read(folder, content):
    return read_recipe(write(folder, {"r.json": json.dumps(content)}) / "r.json")


FOLLOWED = {
    "both rates at 0": (LORA_TAB | {"unet_lr": 0, "text_encoder_lr": 0}, {TE: True, "learning_rate": 1e-4}),
    "an empty rate": (LORA_TAB | {"unet_lr": 2e-4, "text_encoder_lr": ""}, {TE: False, "learning_rate": 2e-4}),
    "an alpha of 0": (
        LORA | {"network_alpha": 0, "network_args": ["conv_dim=4", "conv_alpha=0"]},
        {"alpha": 8, "conv_alpha": 4},
    ),
    "a LoRA never stops": (LORA_TAB | {STOP: 50}, {TE: True, "text_encoder_steps": None}),
    "nor at the start": (LORA | {STOP: -1}, {TE: True}),
    "a share of steps": (DREAMBOOTH_TAB | {STOP: 25, "max_train_steps": 800}, {TE: True, "text_encoder_steps": 200}),
    "a share of epochs": (DREAMBOOTH_TAB | {STOP: 50, "epoch": 4}, {TE: True, "text_encoder_epochs": 2}),
    "the script counts steps": (FULL | {STOP: 25}, {TE: True, "text_encoder_steps": 25}),
    "a rate alone": (FULL | {"learning_rate_te1": 1e-6}, {TE: False, "text_encoder_lr": None}),
    "the other model's rates": (
        DREAMBOOTH_TAB | {"learning_rate_te": 2e-6, "learning_rate_te1": 1e-5, "learning_rate_te2": 0},
        {TE: True, "text_encoder_lr": 2e-6},
    ),
    "named repeats": (LORA | {"train_data_dir": "a", "dataset_repeats": 10, "max_train_epochs": 2}, {"epochs": 2}),
    "a cosine's cycles": (
        LORA | {"lr_scheduler": "cosine_with_min_lr", "lr_scheduler_num_cycles": 3},
        {"schedule": "cosine_waves", "schedule_cycles": 1.5},
    ),
    "a restart for each epoch": (
        LORA_TAB | {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": "", "epoch": 5},
        {"schedule_cycles": 5},
    ),
    "SD 2's layers": (LORA | {"v2": True, "clip_skip": 2}, {"clip_skip": 3}),
    "batches": (
        toolkit(steps=3000, gradient_accumulation_steps=4, timestep_type="weighted", noise_scheduler="flowmatch"),
        {"steps": 750, "accumulation": 4, "save_every": 50, "timestep_sampling": "weighted"},
    ),
    "one rate for all": (toolkit("sdxl", train_text_encoder=True, text_encoder_lr=1e-5), {"text_encoder_lr": None}),
    "adafactor": (toolkit(optimizer="adafactor", max_grad_norm=1), {"max_grad_norm": 0}),
    "cached captions": (
        toolkit(dataset={"shuffle_tokens": True, "token_dropout_rate": 0.1}, cache_text_embeddings=True),
        {"shuffle_tags": False, "tag_dropout": 0},
    ),
    "beyond the blocks": (toolkit("flux", {"transformer_only": False}), {"layers": "all", "layer_filter": None}),
    "T5's usual length": (ONE_FLUX, {"max_tokens": 76, "truncate": "hard"}),
    "T5's length": (ONE_FLUX | {"text_encoder_2_sequence_length": 256}, {"max_tokens": 255}),
    "Qwen's length": (ONE_FLUX | {"model_type": "FLUX_2", "text_encoder_sequence_length": 112}, {"max_tokens": 100}),
    "Qwen never trains": (ONE_SDXL | {"model_type": "Z_IMAGE"}, {TE: None}),
}
NAMED = [
    (LORA_TAB | {"unet_lr": 0, "text_encoder_lr": 5e-5}, "unet_lr"),
    (LORA | {"unet_lr": 0}, "unet_lr"),
    (FULL | {TE: True, "learning_rate_te1": 1e-6, "learning_rate_te2": 0}, "learning_rate_te2"),
    (FULL | {TE: True, "learning_rate_te1": 1e-6}, "learning_rate_te1"),
    (DREAMBOOTH_TAB | {STOP: 50, "epoch": 3}, STOP),
    (FLUX | {"cache_text_encoder_outputs": True}, "network_train_unet_only"),
    (FULL | {"fused_optimizer_groups": 4}, "fused_optimizer_groups"),
    (ANIMA | {"t5_max_token_length": 64}, "t5_max_token_length"),
    (LORA_TAB | {"num_processes": 2}, "num_processes"),
    (toolkit(unload_text_encoder=True), "train.unload_text_encoder"),
    (toolkit(noise_scheduler="ddpm"), "train.noise_scheduler"),
    (toolkit(gradient_accumulation_steps=-1), "train.gradient_accumulation_steps"),
    (toolkit(dataset={"buckets": False}), "datasets.buckets"),
    (
        toolkit("flux2_klein_4b", {"network_kwargs": {"ignore_if_contains": ["double_blocks"]}}),
        "network.network_kwargs.ignore_if_contains",
    ),
    (ONE_FLUX | {"text_encoder_2": {"train": False, "include": False}}, "text_encoder_2.include"),
    (ONE_SDXL | {"text_encoder_2": {"stop_training_after": 5}}, "text_encoder_2.stop_training_after"),
    (ONE_SDXL | {"multi_gpu": True}, "multi_gpu"),
]
APPLIED = [
    (toolkit(optimizer_params={"weight_decay": 0.1}), "train.optimizer_params.weight_decay"),
    (LORA_TAB | {"sdxl": True}, "sdxl"),
    (LORA_TAB | {"flux1_checkbox": True}, "flux1_checkbox"),
    (ONE_SDXL | {"aspect_ratio_bucketing": False}, "aspect_ratio_bucketing"),
    (ONE_SDXL | {"optimizer": {"optimizer": "CAME", "eps": 1e-20}}, "optimizer.eps"),
    (
        ONE_SDXL | {"optimizer": {"optimizer": "ADAMW"}, "optimizer_defaults": {"ADAMW": {"weight_decay": 0.2}}},
        "optimizer_defaults.ADAMW.weight_decay",
    ),
]


@pytest.mark.parametrize("case", FOLLOWED)
def test_it_is_followed(tmp_path, case):
    content, expected = FOLLOWED[case]
    imported = read(tmp_path, content)
    assert {name: imported.settings.get(name) for name in expected} == expected
    assert imported.not_honoured == []


@pytest.mark.parametrize(("content", "key"), NAMED, ids=[key for _, key in NAMED])
def test_it_is_named(tmp_path, content, key):
    assert read(tmp_path, content).not_honoured == [key]


@pytest.mark.parametrize(("content", "key"), APPLIED, ids=[key for _, key in APPLIED])
def test_an_applied_key_is_not_called_idle(tmp_path, content, key):
    imported = read(tmp_path, content)
    assert key not in imported.no_effect + imported.not_honoured


def test_what_was_right_beside_those_keys_stays(tmp_path):
    assert read(tmp_path, toolkit(steps=3000, gradient_accumulation=4)).settings["steps"] == 3000
    assert read(tmp_path, toolkit(unload_text_encoder=True, cache_text_embeddings=True)).not_honoured == []
    listed = LORA | {"train_data_dir": "a", "in_json": "a.json", "dataset_repeats": 10, "max_train_epochs": 2}
    assert read(tmp_path, listed).settings["epochs"] == 20


def test_a_folders_own_repeats_win_over_dataset_repeats(tmp_path):
    recipe = LORA | {"dataset_config": "d.toml", "dataset_repeats": 10, "max_train_epochs": 2}
    plain = "[[datasets.subsets]]\nimage_dir = 'a'\n"
    repeated = plain + "num_repeats = 3\n"
    for subsets, epochs, named in ((plain, 20, []), (repeated, 2, []), (plain + repeated, 2, ["dataset_repeats"])):
        imported = read(write(tmp_path, {"d.toml": "[[datasets]]\n" + subsets}), recipe)
        assert (imported.settings["epochs"], imported.not_honoured) == (epochs, named)


def test_kohyas_metadata_tells_of_several_cards_and_of_folders_that_differ(tmp_path):
    subsets = [{"flip_aug": False}, {"flip_aug": True}]
    metadata = {"ss_learning_rate": "1e-4", "ss_network_dim": "4", "ss_total_batch_size": "8"}
    metadata["ss_datasets"] = json.dumps([{"batch_size_per_device": 2, "subsets": subsets}])
    save_file({"weight": torch.zeros(1)}, tmp_path / "a.safetensors", metadata)
    imported = read_recipe(tmp_path / "a.safetensors")
    assert (imported.settings.get("accumulation"), imported.not_honoured) == (4, ["ss_flip_aug"])


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    if not hasattr(pytest.importorskip("diffusers"), "Krea2Transformer2DModel"):
        pytest.skip("needs a newer diffusers")

    def of(family):
        folder = tmp_path_factory.getbasetemp() / f"meanings-{family}"
        if not folder.exists():
            write_blank_model(folder, family, blank_configs(family, tiny=True))
        return folder

    return of


def test_ai_toolkits_usual_z_image_job_trains_the_main_blocks(tmp_path, data, tiny_model):
    imported = read(tmp_path, toolkit(timestep_type="weighted"))
    settings = imported.values() | {"resolution": 128, "steps": 1, "learning_rate": 1e-3, "accept_recipe": True}
    del settings["data"]
    trained = load_file(train_here(make_run(tmp_path / "run", data, tiny_model("z_image"), **settings)).result)
    assert {key.split(".")[1] for key in trained} == {"layers"}
    assert all(tensor.any() for tensor in trained.values())
    assert any("adaLN" in key for key in trained)


def test_weighted_timesteps_are_uniform_and_weighed_as_in_ai_toolkit():
    # Entries of its table, at timesteps that Tagloom's curve only passes between.
    theirs = {0.005: 0.446, 0.15: 0.729, 0.25: 0.715, 0.35: 0.762, 0.55: 1.0, 0.75: 1.355, 0.825: 1.481, 0.995: 0.962}
    schedule = {"prediction_type": "flow", "training_shift": 3.0}
    objective = make_objective(schedule, TrainSettings(timestep_sampling="weighted"), torch.device("cpu"))
    latents = torch.zeros(len(theirs), 1, 2, 2)
    noised = objective.add_noise(latents, latents, torch.tensor(list(theirs)))
    assert noised.time.tolist() == pytest.approx(list(theirs))
    assert noised.weights.tolist() == pytest.approx(list(theirs.values()), rel=0.015)


def test_a_distilled_repository_is_refused_before_its_weights_are_fetched(monkeypatch, tmp_path, tiny_model):
    remote = shutil.copytree(tiny_model("z_image"), tmp_path / "remote")
    write(remote, {"model_index.json": '{"is_distilled": true}'})
    local = tmp_path / "local"

    def download(name, allow_patterns, **_):
        names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]
        wanted = [name for name in names if any(fnmatch(name, pattern) for pattern in allow_patterns)]
        return write(local, {name: (remote / name).read_bytes() for name in wanted})

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(TagloomError, match="is distilled"):
        find_checkpoint("someone/model")
    assert not list(local.rglob("*.safetensors"))
