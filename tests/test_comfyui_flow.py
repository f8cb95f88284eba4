"""The transformers, trained through the nodes from separate files, against ComfyUI's own implementations."""

import ctypes
import gc
import json
import platform
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from comfy_host import HOST, NEEDS_HOST, chain
from flow_files import separate_files
from kit import blank_configs, gap, original_shapes, shake, write, write_blank_model
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tagloom.engine.training.starting import load
from tagloom.engine.weights.spellings import usual_key

pytestmark = NEEDS_HOST
EACH_ADAPTER = pytest.mark.parametrize("adapter", ["lora", "dora", "lokr", "loha"])
SIGMA = 0.625
NEEDS_KREA = pytest.mark.skipif(not Path(HOST or "", "comfy", "ldm", "krea2").is_dir(), reason="needs a newer ComfyUI")
NARROW = {  # as far as the host lets them be
    "z_image": {"n_layers": 1},
    "flux2": {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2},
    "krea2": {"num_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 768},
}
FOLDERS = {"model": "diffusion_models", "vae_file": "vae"}


@pytest.fixture(autouse=True)
def memory_given_back(tmp_path):
    """Training tells glibc to keep what it frees, and each test here takes gigabytes."""
    yield
    shutil.rmtree(tmp_path)
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def host_files(comfy, folder, family, configs):
    write_blank_model(folder / family, family, configs, torch.bfloat16)
    if family in NARROW:
        shake(folder / family)
    files = separate_files(family, folder / family, folder)
    shutil.rmtree(folder / family)
    return {
        name: path.replace(comfy.base / "models" / FOLDERS.get(name, "text_encoders") / f"{family}-{path.name}")
        for name, path in files.items()
    }


def trained_graph(comfy, folder, family, files, caption, adapter):
    data = write(folder / "data", {"a.png": (128, 128), "a.txt": caption})
    graph = chain(data, family, steps=2, resolution=128, learning_rate=3e-3, rank=4, alpha=2)
    graph["cut"][1]["max_tokens"] = 0
    graph["samples"] = ("TagloomSampleSettings", {"samples": "off", "settings": ["parts", 0]})
    graph["parts"] = ("TagloomFLUXandAnimaSettings", {name: f.name for name, f in files.items() if name != "model"})
    graph["train"][1].update(
        {
            "checkpoint": files["model"].name,
            "mode": adapter.replace("dora", "lora"),
            "name": family + adapter,
        }
    )
    graph["dora"] = ("TagloomLoRASettings", {"dora": adapter == "dora", "settings": ["layers", 0]})
    graph["layers"] = ("TagloomNetworkSettings", {"layers": "all" if adapter == "lokr" else "usual"})
    graph["parts"][1]["settings"] = ["dora", 0]
    if family in NARROW:  # Train Step finds them
        graph["samples"][1]["settings"] = ["dora", 0]
    comfy.forget()
    comfy.run(graph)
    return graph


def probed(comfy, folder, graph, strength, prompt=None):
    """What the host makes of the file `given`, with the LoRA at that strength."""
    files = {"given": str(folder / "given"), "found": str(folder / f"found-{strength}")}
    graph = graph | {
        "own": ("TagloomLoadState", {"state": ["train", 0], "strength": strength}),
        "probe": ("Probe", {"model": ["own", 0], "vae": ["own", 2]} | files),
    }
    if prompt:
        graph["text"] = ("CLIPTextEncode", {"clip": ["own", 1], "text": prompt})
        graph["probe"][1]["text"] = ["text", 0]
    comfy.complaints()
    comfy.run(graph)
    assert [line for line in comfy.complaints() if "clip missing" not in line] == []
    comfy.restart()  # it would keep the memory that it frees
    return load_file(files["found"])


def drawn_inputs():
    torch.manual_seed(0)
    return {"pixels": torch.rand(1, 32, 48, 3), "noise": torch.randn(1, 16, 4, 6), "sigma": torch.tensor(SIGMA)}


def assert_agree(trainer, given, text, host, plain):
    with trainer.predictor.evaluating():
        autoencoder = trainer.predictor.model.load_autoencoder(torch.device("cpu"))
        latents, _ = autoencoder.encode(given["pixels"].permute(0, 3, 1, 2) * 2 - 1)
        if latents.shape[1] == 32:  # the host holds FLUX.2's in patches
            given = given | {"noise": functional.pixel_shuffle(given["noise"], 2)}
            host, plain = (
                {k: functional.pixel_shuffle(own[k], 2) for k in ("latents", "denoised")} for own in (host, plain)
            )
        noisy = host["latents"].lerp(given["noise"], SIGMA)
        ours = trainer.predictor.predict(noisy, given["sigma"][None], text)
    assert gap(latents, host["latents"]) < 1e-3
    with_lora, without = (gap(ours, (noisy - found["denoised"]) / SIGMA) for found in (host, plain))
    assert with_lora < min(0.02, without / 10)


@pytest.mark.comfyui
@EACH_ADAPTER
def test_the_host_takes_every_key_of_a_flux_lora_and_predicts_the_same(comfy, tmp_path, adapter):
    """With one block of each kind at full width. The host's T5 has a fixed depth, so it is given our text states."""
    configs = blank_configs("flux", tiny=False)
    configs["transformer"] |= {"num_layers": 1, "num_single_layers": 1}
    configs["text_encoder_2"]["num_layers"] = 1
    files = host_files(comfy, tmp_path, "flux", configs)
    t5 = {key: tensor.clone() for key, tensor in load_file(files["text_encoder_file"]).items()}
    telltale = "encoder.block.{}.layer.1.DenseReluDense.wi_1.weight".format  # by which the host knows T5-XXL
    save_file(t5 | {telltale(23): t5[telltale(0)].clone()}, files["text_encoder_file"])
    graph, given = trained_graph(comfy, tmp_path, "flux", files, "a cat", adapter), drawn_inputs()
    text = {"states": torch.randn(1, 8, 4096), "pooled": torch.randn(1, 768), "guidance": torch.ones(1)}
    save_file(given | text, tmp_path / "given")
    plain, host = (probed(comfy, tmp_path, graph, strength) for strength in (0, 1))
    run = comfy.run_named(f"flux{adapter}")
    assert_agree(load(run.job(), run.latest_state(), Mock())[0], given, text, host, plain)


@pytest.mark.anima
@EACH_ADAPTER
@pytest.mark.skipif(not Path(HOST or "", "comfy", "ldm", "anima").is_dir(), reason="needs a ComfyUI that has Anima")
def test_the_host_takes_every_key_of_an_anima_lora_and_predicts_the_same_from_a_caption(comfy, tmp_path, adapter):
    """With two blocks, and all else at full size."""
    caption = "a photo of a tram, ^_^ Café 猫"
    configs = blank_configs("anima", tiny=False)
    configs["transformer"]["num_layers"] = 2
    files = host_files(comfy, tmp_path, "anima", configs)
    graph, given = trained_graph(comfy, tmp_path, "anima", files, caption, adapter), drawn_inputs()
    save_file(given, tmp_path / "given")
    plain, host = (probed(comfy, tmp_path, graph, strength, caption) for strength in (0, 1))
    job = (run := comfy.run_named(f"anima{adapter}")).job()
    trainer = load(job, run.latest_state(), Mock())[0]
    with trainer.predictor.evaluating():
        text = trainer.predictor.encode(trainer.predictor.model.tokenize(job.captions.preview(), torch.zeros(1)))
    assert gap(text["states"], host["read"]) < 1e-3
    assert_agree(trainer, given, text, host, plain)


@pytest.mark.comfyui
@NEEDS_KREA
@pytest.mark.parametrize("family", NARROW)
def test_the_host_builds_the_network_of_a_real_size_file(comfy, family):
    _, stored = original_shapes(family, blank_configs(family, tiny=False))
    shapes = {key: list(tensor.shape) for key, tensor in stored.items()}
    (found,) = comfy.run({"layout": ("Layout", {"shapes": json.dumps(shapes)})})["layout"]["shapes"]
    assert {usual_key(key): shape for key, shape in found.items()} == shapes


@pytest.mark.comfyui
@NEEDS_KREA
@pytest.mark.parametrize("adapter", ["lora", "lokr"])
@pytest.mark.parametrize("family", NARROW)
def test_the_host_takes_every_key_and_predicts_the_same_from_a_caption(comfy, tmp_path, family, adapter):
    caption = "a photo of a tram, ^_^ Café 猫"
    configs = blank_configs(family, tiny=False)
    configs["transformer"] |= NARROW[family]
    configs["text_encoder"] |= {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    for kind in ("diffusion_models", "text_encoders", "vae"):
        for path in (comfy.base / "models" / kind).iterdir():
            path.unlink()
    files = host_files(comfy, tmp_path, family, configs)
    for name, usual in (("text_encoder_file", "qwen_4b"), ("vae_file", "qwen_image" if family == "krea2" else "ae")):
        files[name].rename(files[name].with_stem(usual))
    graph = trained_graph(comfy, tmp_path, family, {"model": files["model"]}, caption, adapter)
    given = drawn_inputs() | ({"noise": torch.randn(1, 128, 2, 3)} if family == "flux2" else {})
    save_file(given, tmp_path / "given")
    plain, host = (probed(comfy, tmp_path, graph, strength, caption) for strength in (0, 1))
    job = (run := comfy.run_named(f"{family}{adapter}")).job()
    trainer = load(job, run.latest_state(), Mock())[0]
    with trainer.predictor.evaluating():
        text = trainer.predictor.encode(trainer.predictor.model.tokenize(job.captions.preview(), torch.zeros(1)))
    assert gap(text["states"][text["mask"]] if "mask" in text else text["states"][0], host["read"][0]) < 1e-3
    assert_agree(trainer, given, text, host, plain)
