"""Recognising a Stable Diffusion checkpoint, and reading its sizes from its tensors' shapes."""

import re
from pathlib import Path

from ...errors import TagloomError
from ...files import read_text
from ..checkpoint import Checkpoint, Config, Shapes, count_keys, part_configs, read_json, within
from .keys import current_key
from .variants import (
    SCHEDULE,
    UNET_PREFIX,
    VAE_PREFIX,
    VARIANTS,
    Encoder,
    clip_config,
    unet_config,
    vae_config,
    whole_depth,
)


def describe_file(path: Path, shapes: Shapes, metadata: dict[str, str]) -> Checkpoint | None:
    shapes = {current_key(key): shape for key, shape in shapes.items()}
    if f"{UNET_PREFIX}input_blocks.0.0.weight" not in shapes:
        return None
    if "edm_mean" in shapes or "edm_vpred.sigma_max" in shapes:
        raise TagloomError(f"{path}: an EDM model (Playground, CosXL), which Tagloom does not train. Pick another.")
    _check_inputs(path, shapes[f"{UNET_PREFIX}input_blocks.0.0.weight"][1])
    found = [name for name, variant in VARIANTS.items() if all(within(shapes, e.prefix) for e in variant.encoders)]
    try:
        (family,) = found
        configs = {e.part: sized_clip(e, within(shapes, e.prefix)) for e in VARIANTS[family].encoders}
        configs["unet"] = _unet(family, within(shapes, UNET_PREFIX))
        configs["vae"] = _vae(family, within(shapes, VAE_PREFIX))
    except (ValueError, KeyError, StopIteration):
        raise TagloomError(
            f"{path}: lacks the VAE, text encoder or UNet layers of SD 1.x, SD 2.x or SDXL base. "
            "Use a complete checkpoint of one of these."
        ) from None
    if family == "sd2":
        configs["text_encoder"]["num_hidden_layers"] -= 1  # never read, so diffusers folders leave it out too
    configs["scheduler"] = SCHEDULE | _prediction(path, shapes, metadata)
    return Checkpoint(str(path), path.name, family, VARIANTS[family].resolution, _text_layers(family, configs), configs)


def describe_folder(path: Path, name: str) -> Checkpoint | None:
    if not (path / "unet" / "config.json").is_file():
        return None
    unet = read_json(path / "unet" / "config.json")
    _check_inputs(path, unet.get("in_channels", 4))
    family = "sdxl" if unet.get("addition_embed_type") else "sd2" if unet.get("use_linear_projection") else "sd15"
    parts = ["unet", "vae", *(encoder.part for encoder in VARIANTS[family].encoders)]
    configs = part_configs(path, parts)
    scheduler = read_json(path / "scheduler" / "scheduler_config.json")
    configs["scheduler"] = SCHEDULE | {"prediction_type": "epsilon"}
    configs["scheduler"] |= {
        k: scheduler[k] for k in (*configs["scheduler"], "rescale_betas_zero_snr") if k in scheduler
    }
    size = unet.get("sample_size")
    resolution = max(size * 8, 64) if isinstance(size, int) else VARIANTS[family].resolution
    return Checkpoint(str(path), name, family, resolution, _text_layers(family, configs), configs)


def _text_layers(family: str, configs: dict[str, Config]) -> int:
    return min(whole_depth(family, configs[encoder.part]) for encoder in VARIANTS[family].encoders)


def _check_inputs(path: Path, channels: int) -> None:
    if channels != 4:
        raise TagloomError(f"{path}: an inpainting or editing model. Train on its ordinary version.")


def _prediction(path: Path, shapes: Shapes, metadata: dict[str, str]) -> Config:
    """Empty where nothing says what the model predicts."""
    if "v_pred" in shapes:
        return {"prediction_type": "v_prediction", "rescale_betas_zero_snr": "ztsnr" in shapes}
    beside = path.with_suffix(".yaml")  # how the webuis are told
    in_yaml = beside.is_file() and re.search(r"^\s*parameterization:\s*[\"']?v\b", read_text(beside), re.MULTILINE)
    return {"prediction_type": "v_prediction"} if in_yaml or metadata.get("modelspec.prediction_type") == "v" else {}


def _unet(family: str, shapes: Shapes) -> Config:
    resnets = count_keys(shapes, lambda n: f"input_blocks.{n + 1}.0.in_layers.2.weight")
    levels = count_keys(shapes, lambda n: f"input_blocks.{n * (resnets + 1) + 1}.0.in_layers.2.weight")
    blocks = [f"input_blocks.{level * (resnets + 1) + 1}." for level in range(levels)]
    widths = [shapes[f"{block}0.in_layers.2.weight"][0] for block in blocks]
    depths = [_depth(within(shapes, f"{block}1.")) for block in blocks]
    context = shapes["middle_block.1.transformer_blocks.0.attn2.to_k.weight"][1]
    added = shapes["label_emb.0.0.weight"][1] if family == "sdxl" else 0
    return unet_config(family, widths, resnets, depths, context, added)


def _depth(shapes: Shapes) -> int:
    return count_keys(shapes, lambda n: f"transformer_blocks.{n}.norm1.weight")


def _vae(family: str, shapes: Shapes) -> Config:
    if "quant_conv.weight" not in shapes:
        raise KeyError("vae")
    return sized_vae(family, shapes)


def sized_vae(family: str, shapes: Shapes) -> Config:
    levels = count_keys(shapes, lambda n: f"encoder.down.{n}.block.0.conv1.weight")
    widths = [shapes[f"encoder.down.{level}.block.0.conv1.weight"][0] for level in range(levels)]
    return vae_config(family, widths, count_keys(shapes, lambda n: f"encoder.down.0.block.{n}.conv1.weight"))


def sized_clip(encoder: Encoder, shapes: Shapes) -> Config:
    key = (
        "transformer.resblocks.{}.mlp.c_fc.weight"
        if encoder.open_clip
        else "text_model.encoder.layers.{}.mlp.fc1.weight"
    )
    inner, width = shapes[key.format(0)]
    return clip_config(encoder, width, count_keys(shapes, key.format), inner)
