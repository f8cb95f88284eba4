"""Our latents, text conditioning and predictions against ComfyUI's own, on the same checkpoint."""

import pytest
import torch
from comfy_host import NEEDS_HOST
from diffusers import DDPMScheduler
from kit import gap, loaded, tokens
from safetensors.torch import load_file, save_file

from tagloom.engine.captions.caption import parse_caption
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.adapters.adapter import make_adapter
from tagloom.engine.training.objectives import make_objective

pytestmark = [pytest.mark.comfyui, NEEDS_HOST]
CPU, TIME = torch.device("cpu"), 600
SHORT, LONG = "a photo of a tram, red livery, ^_^, 1girl", ", ".join(f"tag number {n}" for n in range(25))
LORA = {"rank": 4, "alpha": 1.5}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd15", {}),
        ("sd15", {"clip_skip": 2, "prediction": "v_prediction", "zero_terminal_snr": True}),
        ("sd15", LORA | {"conv_rank": 2}),
        ("sd15", LORA | {"conv_rank": 2, "dora": True}),
        ("sd15", LORA | {"mode": "lokr", "conv_rank": 2, "conv_alpha": 3, "layers": "all", "train_norms": True}),
        ("sd15", LORA | {"mode": "loha", "conv_rank": 2, "dora": True}),
        ("sd2", LORA | {"mode": "lokr", "lokr_decompose_both": True, "dora": True}),
        ("sd2", LORA | {"mode": "loha"}),
        ("sd2", {}),
        ("sd2", LORA | {"clip_skip": 3}),
        ("sdxl", {}),
        ("sdxl", LORA | {"conv_rank": 2, "clip_skip": 3}),
        ("sdxl", LORA | {"mode": "lokr", "conv_rank": 2, "lokr_full_matrix": True, "lokr_factor": 8}),
        ("sdxl", LORA | {"mode": "loha", "conv_rank": 2, "layers": "all", "train_norms": True}),
        ("sdxl", LORA | {"conv_rank": 2, "conv_alpha": 3, "dora": True, "layer_filter": "not to_k"}),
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
        network = make_adapter(model, TrainSettings(train_text_encoder=True, **settings), 0)
        for name, weight in network.parameters.items():
            weight.data += torch.randn_like(weight) * (0.1 if "lora_up" in name else 0.005 if "hada" in name else 0.02)
        save_file(network.file_tensors(), comfy.base / "models" / "loras" / (name := f"{tmp_path.name}.safetensors"))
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
        noisy, time, *_ = objective.add_noise(latents, given["noise"], torch.tensor([(TIME + 0.5) / 1000]))
        text = model.encode_text(tokens(*map(parse_caption, prompts), max_tokens=150, truncate="hard"))
        ours = model.predict(
            noisy.repeat(3, 1, 1, 1), time.repeat(3), text | {"geometry": torch.tensor([[64.0, 96, 0, 0, 64, 96]] * 3)}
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
