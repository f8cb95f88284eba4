"""Our latents, text conditioning and predictions against ComfyUI's own, on the same checkpoint."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from comfy_host import NEEDS_HOST, chain
from diffusers import DDPMScheduler
from flow_files import separate_files
from kit import loaded, tokens, write
from safetensors.torch import load_file, save_file

from tagloom.engine.captions.caption import parse_caption
from tagloom.engine.models.flow import blank as flow
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.loop import load
from tagloom.engine.training.lora_network import LoraNetwork
from tagloom.engine.training.objectives import make_objective

pytestmark = [pytest.mark.comfyui, NEEDS_HOST]
CPU, TIME = torch.device("cpu"), 600
SHORT, LONG = "a photo of a tram, red livery, ^_^, 1girl", ", ".join(f"tag number {n}" for n in range(25))
LORA = {"rank": 4, "alpha": 1.5}


def gap(first, second):
    return ((first - second).norm() / second.norm()).item()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd15", {}),
        ("sd15", {"clip_skip": 2, "prediction": "v_prediction", "zero_terminal_snr": True}),
        ("sd15", LORA | {"conv_rank": 2}),
        ("sd15", LORA | {"conv_rank": 2, "dora": True}),
        ("sd2", {}),
        ("sd2", LORA | {"clip_skip": 3}),
        ("sdxl", {}),
        ("sdxl", LORA | {"conv_rank": 2, "clip_skip": 3}),
    ],
    ids=str,
)
def test_the_host_computes_what_we_train(comfy, tmp_path, family, settings):
    torch.manual_seed(0)
    model = loaded(comfy.checkpoint(family), **settings)
    given = {"pixels": torch.rand(1, 64, 96, 3), "noise": torch.randn(1, 4, 8, 12), "time": torch.tensor(TIME)}
    save_file(given, tmp_path / "given")
    graph = {"base": ("CheckpointLoaderSimple", {"ckpt_name": f"{family}.safetensors"})}
    wires, network = {"model": ["base", 0], "clip": ["base", 1]}, None
    if "rank" in settings:
        if "dora" not in settings:
            model.fuse_projections()
        network = LoraNetwork(model.lora_targets(True, "conv_rank" in settings), TrainSettings(**settings), 0)
        for name, weight in network.parameters.items():
            weight.data += torch.randn_like(weight) * (0.1 if "lora_up" in name else 0.02)
        save_file(network.tensors(), comfy.base / "models" / "loras" / (name := f"{tmp_path.name}.safetensors"))
        graph["lora"] = ("LoraLoader", wires | {"lora_name": name, "strength_model": 1, "strength_clip": 1})
        wires = {"model": ["lora", 0], "clip": ["lora", 1]}
    if "clip_skip" in settings:
        graph["skip"] = ("CLIPSetLastLayer", {"clip": wires["clip"], "stop_at_clip_layer": -settings["clip_skip"]})
        wires["clip"] = ["skip", 0]
    if "prediction" in settings:
        graph["v"] = ("ModelSamplingDiscrete", {"model": wires["model"], "sampling": "v_prediction", "zsnr": True})
        wires["model"] = ["v", 0]
    for number, prompt in enumerate(prompts := (SHORT, "", LONG)):
        graph[f"text{number}"] = ("CLIPTextEncode", {"clip": wires["clip"], "text": prompt})
        files = {"given": str(tmp_path / "given"), "found": str(tmp_path / str(number))}
        graph[f"probe{number}"] = (
            "Probe",
            {"model": wires["model"], "text": [f"text{number}", 0], "vae": ["base", 2]} | files,
        )
    comfy.complaints()
    comfy.run(graph)
    assert comfy.complaints() == []
    comfy.forget()

    with torch.no_grad(), network.bound() if network else torch.no_grad():
        latents, _ = model.load_autoencoder(CPU).encode(given["pixels"].permute(0, 3, 1, 2) * 2 - 1)
        objective = make_objective(model.schedule, TrainSettings(), CPU)
        noisy, time, *_ = objective.pose(latents, given["noise"], torch.tensor([(TIME + 0.5) / 1000]))
        text = model.encode_text(tokens(*map(parse_caption, prompts), max_tokens=150, truncate="hard"))
        ours = model.predict(
            noisy.repeat(3, 1, 1, 1), time.repeat(3), text, torch.tensor([[64.0, 96, 0, 0, 64, 96]] * 3)
        )
    signal = DDPMScheduler(**model.schedule).alphas_cumprod[TIME]
    # The host rounds a text encoder with its LoRA merged in to fp16.
    tolerance = 5e-3 if network else 2e-4
    for number in range(3):
        host = load_file(tmp_path / str(number))
        assert host["states"].shape[1] == (77, 77, 154)[number]
        noise = (noisy - signal.sqrt() * host["denoised"]) / (1 - signal).sqrt()
        theirs = signal.sqrt() * noise - (1 - signal).sqrt() * host["denoised"] if "prediction" in settings else noise
        assert gap(latents, host["latents"]) < 1e-3
        assert gap(text["states"][number, : host["states"].shape[1]], host["states"][0]) < tolerance
        assert family != "sdxl" or gap(text["pooled"][number], host["pooled"][0]) < tolerance
        assert gap(ours[number], theirs[0]) < tolerance
        assert gap(ours[number - 1], theirs[0]) > 10 * gap(ours[number], theirs[0])  # another caption would show


def test_the_host_takes_every_key_of_a_flux_lora_and_predicts_the_same(comfy, tmp_path, data):
    """With one block of each kind at full width. The host's T5 has a fixed depth, so it is given our text states."""
    configs, models = flow.blank_configs("flux", tiny=False), comfy.base / "models"
    configs["transformer"] |= {"num_layers": 1, "num_single_layers": 1}
    configs["text_encoder_2"]["num_layers"] = 1
    flow.write_blank_model(tmp_path / "flux", "flux", configs, torch.bfloat16)
    files = separate_files("flux", tmp_path / "flux", tmp_path)
    t5 = {key: tensor.clone() for key, tensor in load_file(files["text_encoder_file"]).items()}
    telltale = "encoder.block.{}.layer.1.DenseReluDense.wi_1.weight".format  # by which the host knows T5-XXL
    save_file(t5 | {telltale(23): t5[telltale(0)].clone()}, files["text_encoder_file"])
    for path, folder in zip(files.values(), ("diffusion_models", "vae", "text_encoders", "text_encoders"), strict=True):
        path.rename(models / folder / path.name)
    shutil.rmtree(tmp_path / "flux")
    graph = chain(data, "flux", steps=2, resolution=128, learning_rate=3e-3, rank=4, alpha=2)
    parts = {name: path.name for name, path in files.items() if name != "model"}
    graph["samples"] = ("TagloomSampleSettings", {"samples": "off", "settings": ["parts", 0]})
    graph["parts"] = ("TagloomFLUXandAnimaSettings", parts)
    graph["load"][1]["folder"] = str(write(tmp_path / "data", {"a cat.png": (128, 128)}))
    graph["train"][1]["checkpoint"] = "model.safetensors"
    comfy.run(graph)

    run = comfy.run_named("flux")
    trainer = load(run.job(), run.latest_state(), Mock())[0]
    text = {"states": torch.randn(1, 8, 4096), "pooled": torch.randn(1, 768), "guidance": torch.ones(1)}
    given = {"pixels": torch.rand(1, 32, 48, 3), "noise": torch.randn(1, 16, 4, 6), "sigma": torch.tensor(0.625)}
    save_file(given | text, tmp_path / "given")
    for strength in (0, 1):
        graph[f"own{strength}"] = ("TagloomLoadState", {"state": ["train", 0], "strength": strength})
        wires = {"model": [f"own{strength}", 0], "vae": [f"own{strength}", 2]}
        graph[f"probe{strength}"] = (
            "Probe",
            wires | {"given": str(tmp_path / "given"), "found": str(tmp_path / str(strength))},
        )
    comfy.complaints()
    comfy.run(graph)
    assert [line for line in comfy.complaints() if "clip missing" not in line] == []
    comfy.forget()
    plain, host = (load_file(tmp_path / name) for name in "01")
    with trainer.evaluating():
        latents, _ = trainer.model.load_autoencoder(CPU).encode(given["pixels"].permute(0, 3, 1, 2) * 2 - 1)
        noisy = host["latents"].lerp(given["noise"], 0.625)
        ours = trainer.predict(noisy, given["sigma"][None], text, None)
    assert gap(latents, host["latents"]) < 1e-3
    with_lora, without = (gap(ours, (noisy - found["denoised"]) / 0.625) for found in (host, plain))
    assert with_lora < min(0.02, without / 10)
