"""Quantised, respelt and incomplete files, as ComfyUI's own loaders read them and as we do."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from comfy_host import HOST, NEEDS_HOST, chain
from flow_files import kohya_lora, separate_files
from kit import blank_configs, gap, loaded, make_job, ready, write, write_blank_model
from safetensors.torch import load_file, save_file
from stored_forms import half_converted, quantised

from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.objectives import make_objective
from tagloom.engine.training.starting import load

_FORMATS = Path(HOST or "", "comfy", "quant_ops.py")
RECENT = _FORMATS.is_file() and "int8_tensorwise" in _FORMATS.read_text("utf-8")
pytestmark = [pytest.mark.comfyui, NEEDS_HOST, pytest.mark.skipif(not RECENT, reason="needs a ComfyUI that reads int8")]
CPU = torch.device("cpu")
TIME = 600
SIGMA = 0.625
UNET = "model.diffusion_model."
VAE = "first_stage_model."
T5_LAYER = "encoder.block.0.layer.0.SelfAttention.q"


def put(comfy, folder, name, tensors, metadata=None):
    path = comfy.base / "models" / folder / f"{name}.safetensors"
    save_file(tensors, path, metadata or None)
    return path


def probed(comfy, folder, graph, given, model, vae):
    save_file(given, folder / "given")
    probe = {"model": model, "vae": vae, "given": str(folder / "given"), "found": str(folder / "found")}
    comfy.forget()
    comfy.complaints()
    comfy.run(graph | {"probe": ("Probe", probe)})
    assert [line for line in comfy.complaints() if "clip missing" not in line and "Missing weight" not in line] == []
    return {name: tensor.clone() for name, tensor in load_file(folder / "found").items()}


def training(folder, name, model, mode, **files):
    data = write(folder / "data", {"a.png": (128, 128), "a.txt": "a cat"})
    graph = chain(data, name, mode, steps=1, resolution=128)
    graph["samples"] = ("TagloomSampleSettings", {"samples": "off", "settings": ["parts", 0]})
    graph["parts"] = ("TagloomFLUXandAnimaSettings", {setting: path.name for setting, path in files.items()})
    graph["train"][1]["checkpoint"] = model.name
    return graph


def sd_gaps(comfy, folder, graph, source, model):
    """Between the host's latents and noise prediction and those of our `model`."""
    torch.manual_seed(0)
    text = {"states": torch.randn(1, 77, 768)}
    given = {"pixels": torch.rand(1, 64, 64, 3), "noise": torch.randn(1, 4, 8, 8), "time": torch.tensor(TIME)}
    host = probed(comfy, folder, graph, given | text | {"pooled": torch.zeros(1, 768)}, [source, 0], [source, 2])
    objective = make_objective(model.schedule, TrainSettings(), CPU)
    level = torch.tensor([(TIME + 0.5) / 1000])
    with torch.no_grad():
        latents, _ = model.load_autoencoder(CPU).encode(given["pixels"].permute(0, 3, 1, 2) * 2 - 1)
        noisy, time, *_ = objective.add_noise(latents, given["noise"], level)
        noise = model.predict(noisy, time, text)
    # Only the true noise and the host's picture add up to the noisy latents again.
    theirs = noisy - objective.add_noise(host["denoised"], torch.zeros_like(noise), level).noisy
    return gap(latents, host["latents"]), gap(objective.add_noise(torch.zeros_like(noise), noise, level).noisy, theirs)


@pytest.mark.parametrize("layout", ["old fp8", "fp8", "int8", "convrot", "convrot in metadata"])
def test_the_host_reads_sd_in_8_bits_as_we_do(comfy, tmp_path, layout):
    stored, metadata, _ = quantised(load_file(comfy.checkpoint("sd15")), layout, UNET)
    path = put(comfy, "checkpoints", tmp_path.name, stored, metadata)
    graph = {"base": ("CheckpointLoaderSimple", {"ckpt_name": path.name})}
    gaps = sd_gaps(comfy, tmp_path, graph, "base", loaded(path))
    path.unlink()
    assert max(gaps) < (1e-4 if "fp8" in layout else 1e-2)  # beside int8 weights, the host rounds the inputs too


def test_a_fine_tune_of_an_odd_sd_file_with_vae_file_loads_in_the_host(comfy, tmp_path):
    plain = load_file(comfy.checkpoint("sd15"))
    vae = {key.removeprefix(VAE): tensor for key, tensor in half_converted(plain).items() if key.startswith(VAE)}
    stored = {key: tensor for key, tensor in quantised(plain, "old fp8", UNET)[0].items() if not key.startswith(VAE)}
    base = put(comfy, "checkpoints", "odd", stored | {"lora_te_stray.lora_up.weight": torch.ones(2, 2)})
    graph = training(tmp_path, "odd-tuned", base, "full", vae_file=put(comfy, "vae", "odd-vae", vae))
    comfy.run(graph)
    result = comfy.run_named("odd-tuned").result
    assert load_file(result).keys() == plain.keys()
    tuned = loaded(result)
    for loader in (
        ("CheckpointLoaderSimple", {"ckpt_name": result.name}),
        ("TagloomLoadState", {"state": ["train", 0], "strength": 1}),
        ("TagloomLoadState", {"state": ["train", 0], "strength": 0.999}),  # patched into the base model, in 8 bits
    ):
        gaps = sd_gaps(comfy, tmp_path, graph | {"own": loader}, "own", tuned)
        assert gaps[0] < 1e-3
        assert gaps[1] < (0.05 if loader[1].get("strength") == 0.999 else 1e-3)


@pytest.fixture(scope="module")
def flux(comfy, tmp_path_factory):
    """A narrow FLUX in the host's folders, and as a diffusers folder. The host fixes the other parts' widths."""
    root = tmp_path_factory.mktemp("flux")
    configs = blank_configs("flux", tiny=False)
    configs["transformer"] |= {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    configs["text_encoder_2"]["num_layers"] = 1
    write_blank_model(root / "flux", "flux", configs, torch.bfloat16)
    files = separate_files("flux", root / "flux", root)
    t5 = {key: tensor for key, tensor in load_file(files["text_encoder_file"]).items() if "scale_weight" not in key}
    telltale = "encoder.block.{}.layer.1.DenseReluDense.wi_1.weight".format  # by which the host knows T5-XXL
    t5[telltale(23)] = t5[telltale(0)].clone()
    scaled, _, meant = quantised(t5, "old fp8")
    parts = {part: root / "flux" / part / "diffusion_pytorch_model.safetensors" for part in ("transformer", "vae")}
    shutil.copy(Path(__file__).with_name("comfy_layer_probe.py"), comfy.base / "custom_nodes")
    comfy.restart()
    yield {
        "model": put(comfy, "diffusion_models", "narrow", load_file(files["model"])),
        "diffusers": parts["transformer"],
        "t5_weight": meant[f"{T5_LAYER}.weight"],
        "parts": {
            "vae_file": put(comfy, "vae", "diffusers-ae", load_file(parts["vae"])),
            "clip_file": put(comfy, "text_encoders", "clip", load_file(files["clip_file"])),
            "text_encoder_file": put(comfy, "text_encoders", "scaled-t5", scaled),
        },
    }
    shutil.rmtree(root)


def flux_gaps(comfy, folder, graph, model, vae, trainer):
    torch.manual_seed(0)
    text = {"states": torch.randn(1, 8, 4096), "pooled": torch.randn(1, 768), "guidance": torch.ones(1)}
    given = {"pixels": torch.rand(1, 32, 48, 3), "noise": torch.randn(1, 16, 4, 6), "sigma": torch.tensor(SIGMA)}
    host = probed(comfy, folder, graph, given | text, model, vae)
    with trainer.predictor.evaluating():
        latents, _ = trainer.predictor.model.load_autoencoder(CPU).encode(given["pixels"].permute(0, 3, 1, 2) * 2 - 1)
        noisy = host["latents"].lerp(given["noise"], SIGMA)
        ours = trainer.predictor.predict(noisy, given["sigma"][None], text)
    return gap(latents, host["latents"]), gap(ours, (noisy - host["denoised"]) / SIGMA)


def host_loaders(flux, model):
    return {
        "unet": ("UNETLoader", {"unet_name": model.name, "weight_dtype": "default"}),
        "vae": ("VAELoader", {"vae_name": flux["parts"]["vae_file"].name}),
    }


def test_flux_as_the_host_saves_it_starts_from_a_kohya_lora_as_the_host_applies_it(comfy, tmp_path, flux):
    graph = host_loaders(flux, flux["model"])
    comfy.run(graph | {"save": ("ModelSave", {"model": ["unet", 0], "filename_prefix": "saved"})})
    (saved,) = (comfy.base / "output").glob("saved*.safetensors")
    assert any(key.endswith("key_norm.weight") for key in load_file(saved))
    lora = put(comfy, "loras", "kohya", kohya_lora(flux["model"])[0])
    data = write(tmp_path / "data", {"a.png": (128, 128), "a.txt": "a cat"})
    trainer, _ = ready(make_job(data, saved, **flux["parts"], resolution=128, initial_lora=lora, steps=1))
    trainer.adapter.exporter()(lora.with_name("ours.safetensors"), {})
    assert flux_gaps(comfy, tmp_path, graph, ["unet", 0], ["vae", 0], trainer)[1] > 0.1
    for name in (lora.name, "ours.safetensors"):
        graph["lora"] = ("LoraLoaderModelOnly", {"model": ["unet", 0], "lora_name": name, "strength_model": 1})
        assert max(flux_gaps(comfy, tmp_path, graph, ["lora", 0], ["vae", 0], trainer)) < 5e-3


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_load_state_keeps_the_scales_of_t5_and_of_a_transformer_under_diffusers_names(comfy, tmp_path, flux, mode):
    base = put(comfy, "diffusion_models", f"diffusers-{mode}", quantised(load_file(flux["diffusers"]), "fp8")[0])
    graph = training(tmp_path, f"flux-{mode}", base, mode, **flux["parts"])
    graph["own"] = ("TagloomLoadState", {"state": ["train", 0], "strength": 1})
    layer = {"clip": ["own", 1], "layer": f"t5xxl.transformer.{T5_LAYER}", "found": str(tmp_path / "layer")}
    comfy.run(graph | {"layer": ("LayerProbe", layer)})
    assert gap(load_file(tmp_path / "layer")["weight"], flux["t5_weight"][:, :8]) < 5e-3
    run = comfy.run_named(f"flux-{mode}")
    trainer = load(run.job(), run.latest_state(), Mock())[0]
    assert max(flux_gaps(comfy, tmp_path, graph, ["own", 0], ["own", 2], trainer)) < 1e-2
