"""The transformers as the separate files that ComfyUI's users have."""

import diffusers
import torch
from kit import loaded, weights_of
from safetensors.torch import load_file, save_file


def original_vae(family, folder):
    """The original's names come from diffusers' converter, which is asked what it makes of each candidate."""
    stored = load_file(folder / "vae" / "diffusion_pytorch_model.safetensors")
    if family == "flux2":  # ComfyUI's file has diffusers' names
        return stored
    if family in ("flux", "z_image"):
        model = loaded(folder)
        return {
            model.place("vae", n).key: t[..., None, None] if ".to_" in n and t.dim() == 2 else t
            for n, t in stored.items()
        }
    inner = [f"residual.{n}" for n in (0, 2, 3, 6)] + ["shortcut", "resample.1", "time_conv", "norm", "to_qkv", "proj"]
    lists = {"encoder": "downsamples", "decoder": "upsamples"}
    layers = [
        f"{side}.{group}.{n}.{layer}"
        for side in lists
        for group, count in ((lists[side], 15), ("middle", 3))
        for n in range(count)
        for layer in inner
    ]
    layers += ["conv1", "conv2", *(f"{side}.{layer}" for side in lists for layer in ("conv1", "head.0", "head.2"))]
    names = {}
    for key in (f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias", "gamma")):
        names |= diffusers.loaders.single_file_utils.convert_wan_vae_to_diffusers({key: key})
    return {names[name]: tensor for name, tensor in stored.items()}


def separate_files(family, folder, target):
    model, paths = (
        loaded(folder),
        {name: target / f"{name}.safetensors" for name in ("model", "vae_file", "text_encoder_file", "clip_file")},
    )
    model.export(paths["model"], weights_of(model), {})
    save_file(original_vae(family, folder), paths["vae_file"])
    if family != "flux":
        qwen = load_file(folder / "text_encoder" / "model.safetensors")
        save_file(
            {"model." + key.removeprefix("model."): tensor for key, tensor in qwen.items()}, paths["text_encoder_file"]
        )
        return {name: path for name, path in paths.items() if name != "clip_file"}
    clip = load_file(folder / "text_encoder" / "model.safetensors")
    save_file(
        {"text_model." + key.removeprefix("text_model."): tensor for key, tensor in clip.items()}, paths["clip_file"]
    )
    t5 = load_file(folder / "text_encoder_2" / "model.safetensors")
    key = "encoder.block.0.layer.0.SelfAttention.o."  # stored as a scaled file would
    save_file(
        t5 | {key + "weight": t5[key + "weight"] / 4, key + "scale_weight": torch.tensor(4.0)},
        paths["text_encoder_file"],
    )
    return paths


def kohya_lora(model_file, rank=2, alpha=1.0):
    """A LoRA of every linear layer of a diffusion model's file, and that file's tensors with the LoRA merged in."""
    generator = torch.Generator().manual_seed(0)
    merged = {key: tensor.float() for key, tensor in load_file(model_file).items()}
    lora = {}
    for key, weight in merged.items():
        if weight.dim() != 2 or "llm_adapter" in key or not key.endswith(".weight"):
            continue
        name = "lora_unet_" + key.removeprefix("net.").removesuffix(".weight").replace(".", "_")
        down = torch.randn(rank, weight.shape[1], generator=generator) / weight.shape[1] ** 0.5
        up = torch.randn(len(weight), rank, generator=generator) / 4
        lora |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": torch.tensor(alpha)}
        weight += alpha / rank * up @ down
    return lora, merged
