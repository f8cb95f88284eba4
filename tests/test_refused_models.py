"""Models and files that cannot be trained are refused with their true cause, before any weight is read."""

import errno
import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from diffusers import EDMEulerScheduler, FlowMatchEulerDiscreteScheduler, UNet2DConditionModel
from huggingface_hub.utils import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from kit import blank_configs, loaded, make_job, same_tensors, write_blank_model
from safetensors.torch import load_file, save_file
from stored_forms import as_tensor

from tagloom.engine.errors import TagloomError
from tagloom.engine.model_files.finder import find_checkpoint

LAYER = "model.diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_q"
FP8 = torch.ones(64, 64).to(torch.float8_e4m3fn)
BYTES = torch.ones(64, 32, dtype=torch.uint8)
UNET_FILE = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def file(models, tmp_path_factory):
    path = tmp_path_factory.mktemp("file") / "sd15.safetensors"
    loaded(models["sd15"]).export(path, {}, {})
    return path


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    write_blank_model(folder := tmp_path_factory.mktemp("flux"), "flux", blank_configs("flux", tiny=True))
    return folder


@pytest.fixture
def folder(tmp_path, models):
    return shutil.copytree(models["sd15"], tmp_path / "model")


def refusal(model):
    with pytest.raises(TagloomError) as raised:
        find_checkpoint(str(model))
    return str(raised.value)


def change_config(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"weight": FP8, "weight_scale": BYTES[:, :2], "comfy_quant": as_tensor({"format": "mxfp8"})}, "mxfp8"),
        ({"weight": FP8, "weight_scale": BYTES[:, :2]}, "mxfp8"),
        ({"weight": BYTES, "weight_scale": FP8[:, :4], "weight_scale_2": torch.ones(())}, "nvfp4"),
        ({"weight": BYTES.view(-1, 1), "weight.quant_state.bitsandbytes__nf4": BYTES[0]}, "nf4"),
        ({"weight": BYTES.char(), "comfy_quant": as_tensor({"format": "convrot_w4a4"})}, "convrot_w4a4"),
        ({"weight": FP8, "scale_weight": torch.ones(2, 2)}, "block scales"),
        ({"weight": FP8, "weight_scale_inv": torch.ones(1, 1)}, "block scales"),
        ({"weight": FP8.float().char()}, "integers without scales"),
        ({"weight": FP8, "weight_scale": torch.ones(()), "zero_point": torch.ones(())}, "an unknown format"),
        ({"qweight": BYTES}, "SVDQuant"),
    ],
)
def test_quantisations_that_are_not_read_are_named(tmp_path, file, tensors, words):
    layer = {f"{LAYER}.{key}": tensor.clone().contiguous() for key, tensor in tensors.items()}
    save_file(load_file(file) | layer, tmp_path / "m.safetensors")
    assert words in refusal(tmp_path / "m.safetensors").partition("quantised to")[2]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"GGUF\x03\0\0\0" + data, "a GGUF file"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data + b"\0", "should have"),
        (lambda data: b"", "an empty file"),
        (lambda data: data.replace(b'"shape"', b'"shap!"', 1), "header is damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda data: b"<!DOCTYPE html><title>Log in</title>", "a web page"),
    ],
)
def test_a_file_that_is_not_whole_weights_is_named_wherever_it_is_given(tmp_path, data, folder, flux, damage, words):
    path = folder / UNET_FILE
    path.write_bytes(damage(path.read_bytes()))
    for settings in ({"model": path}, {"model": folder}, {"model": flux, "text_encoder_file": path}):
        with pytest.raises(TagloomError, match=words) as raised:
            make_job(data, **settings)
        assert raised.value.problem.file == str(path)


def test_an_unreadable_part_of_a_checkpoint_can_be_replaced(tmp_path, data, flux):
    folder = shutil.copytree(flux, tmp_path / "flux")
    t5 = flux / "text_encoder_2" / "model.safetensors"
    scale = {"encoder.block.0.layer.0.SelfAttention.q.weight_scale": BYTES}
    save_file(load_file(t5) | scale, folder / "text_encoder_2" / t5.name)
    with pytest.raises(TagloomError, match=r"text_encoder_2.*mxfp8"):
        make_job(data, folder)
    assert make_job(data, folder, text_encoder_file=t5).checkpoint.places["text_encoder_2"][0] == str(t5)


def test_shards_load_and_a_missing_one_is_named(folder):
    unet = UNet2DConditionModel.from_pretrained(folder / "unet")
    shutil.rmtree(folder / "unet")
    unet.save_pretrained(folder / "unet", max_shard_size="1MB")
    assert same_tensors(loaded(folder).denoiser.state_dict(), unet.state_dict())
    shard = sorted(folder.glob("unet/*.safetensors"))[1]
    shard.unlink()
    assert refusal(folder).startswith(f"{shard}: this shard is missing")


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_file_larger_than_the_address_space_is_recognised_without_torch(tmp_path, file):
    data = file.read_bytes()
    length = int.from_bytes(data[:8], "little")
    body = data[8 + length :]
    size = 23 * 10**9
    filler = {"dtype": "F16", "shape": [size // 2], "data_offsets": [len(body), len(body) + size]}
    header = json.dumps(json.loads(data[8 : 8 + length]) | {"filler": filler}).encode()
    with (tmp_path / "large.safetensors").open("wb") as large:
        large.write(len(header).to_bytes(8, "little") + header + body)
        large.truncate(large.tell() + size)  # sparse
    script = (
        "import resource, sys; from tagloom.engine.model_files.finder import find_checkpoint;"
        "resource.setrlimit(resource.RLIMIT_AS, (16 * 10**9,) * 2);"
        "print(find_checkpoint(sys.argv[1]).family, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, large.name], capture_output=True, text=True)
    (tmp_path / "large.safetensors").unlink()
    assert done.stdout.split() == ["sd15", "False"], done.stderr


@pytest.mark.parametrize(
    ("scheduler", "words"), [(EDMEulerScheduler, "EDM"), (FlowMatchEulerDiscreteScheduler, "flow")]
)
def test_a_folder_with_another_kind_of_scheduler_is_refused(folder, scheduler, words):
    scheduler().save_pretrained(folder / "scheduler")
    assert words in refusal(folder).removeprefix(str(folder))


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "predicts 'sample'"),
        ("scheduler/scheduler_config.json", {"timestep_type": "continuous"}, "an EDM model"),
        ("scheduler/scheduler_config.json", {"use_flow_sigmas": True}, "flow matching"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "sigmoid"}, "schedule 'sigmoid'"),
        ("scheduler/scheduler_config.json", {"_class_name": "KarrasVeScheduler", "beta_schedule": None}, "KarrasVe"),
        ("vae/config.json", {"latents_mean": [1, 1, 1, 1]}, "an EDM model"),
        ("unet/config.json", {"time_cond_proj_dim": 256}, "consistency model"),
        ("unet/config.json", {"class_embed_type": "projection"}, "unCLIP"),
    ],
)
def test_a_folder_of_another_objective_is_refused(folder, config, changes, words):
    change_config(folder / config, changes)
    assert words in refusal(folder)


def test_a_folders_own_betas_are_trained_with(folder):
    betas = [0.001 + step / 1e5 for step in range(1000)]
    change_config(folder / "scheduler" / "scheduler_config.json", {"trained_betas": betas})
    assert loaded(folder).schedule["trained_betas"] == betas


@pytest.mark.parametrize(
    ("key", "metadata", "yaml", "words"),
    [
        ("edm_mean", {}, "", "an EDM model"),
        ("edm_vpred.sigma_min", {}, "", "an EDM model"),
        ("other", {}, "target: sgm.modules.diffusionmodules.denoiser_scaling.EDMScaling", "an EDM model"),
        ("other", {}, "parameterization: x0", "predicts 'x0'"),
        ("other", {"modelspec.prediction_type": "flow"}, "", "predicts 'flow'"),
        ("model.diffusion_model.time_embed.0.cond_proj.weight", {}, "", "consistency model"),
        ("model.diffusion_model.label_emb.0.0.weight", {}, "", "unCLIP"),
    ],
)
def test_a_file_of_another_objective_is_refused(tmp_path, file, key, metadata, yaml, words):
    save_file(load_file(file) | {key: torch.ones(4, 4)}, tmp_path / "m.safetensors", metadata or None)
    (tmp_path / "m.yaml").write_text(yaml)
    assert words in refusal(tmp_path / "m.safetensors")


@pytest.mark.parametrize(
    ("metadata", "yaml"),
    [({"modelspec.predict_key": "v"}, ""), (None, "target: sgm.modules.diffusionmodules.denoiser_scaling.VScaling")],
)
def test_other_marks_of_v_prediction_are_read(tmp_path, file, metadata, yaml):
    save_file(load_file(file), tmp_path / "m.safetensors", metadata)
    (tmp_path / "m.yaml").write_text(yaml)
    assert loaded(tmp_path / "m.safetensors").schedule["prediction_type"] == "v_prediction"


@pytest.mark.parametrize(
    ("lacking", "key", "words"),
    [
        ("time_text_embed.", "distilled_guidance_layer.in_proj.weight", "Chroma, which"),
        ("proj_out.", "controlnet_x_embedder.weight", "a ControlNet, which"),
    ],
)
def test_fluxs_relatives_are_named(tmp_path, flux, lacking, key, words):
    tensors = load_file(flux / "transformer" / "diffusion_pytorch_model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(lacking)}
    save_file(kept | {key: torch.ones(4, 4)}, tmp_path / "m.safetensors")
    assert words in refusal(tmp_path / "m.safetensors")


def hub_error(kind):
    return kind("refused", response=Mock(headers={}, status_code=401, **{"json.return_value": {}}))


def hidden(cause):
    error = LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (hub_error(GatedRepoError), "gated model on Hugging Face. Accept its licence"),
        (hidden(hub_error(GatedRepoError)), "gated model on Hugging Face. Accept its licence"),
        (hub_error(RepositoryNotFoundError), "If the model is private"),
        (OSError(errno.ENOSPC, "No space left on device"), "The disk filled up"),
    ],
)
def test_the_hubs_refusals_are_explained(monkeypatch, error, words):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    assert words in refusal("someone/model")


def test_an_edm_model_on_the_hub_is_refused_before_its_weights_are_fetched(monkeypatch, folder):
    EDMEulerScheduler().save_pretrained(folder / "scheduler")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download := Mock(return_value=str(folder)))
    assert "an EDM model" in refusal("someone/model")
    assert "safetensors" not in str(download.call_args_list)
