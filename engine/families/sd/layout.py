"""Recognising a Stable Diffusion checkpoint, and reading its sizes from its tensors' shapes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...errors import TagloomError
from ...weights.listing import Shapes, count_keys, within
from ..checkpoint import Checkpoint, Config, part_configs, read_json, untrainable
from ..part import Part
from ..parts.clip import sized_clip
from ..parts.vae import VAE_TELLTALES, sized_vae
from .prediction import file_schedule, folder_schedule
from .variants import UNET_PREFIX, VAE_PREFIX, VARIANTS, unet_config, whole_depth

_LCM = "a latent consistency model (LCM)"
_MORE_INPUTS = "a model with further inputs (unCLIP, a refiner or an upscaler)"
# What a UNet's config may ask for that training does not give it.
_UNET_EXTRAS = {
    "time_cond_proj_dim": _LCM,
    "class_embed_type": _MORE_INPUTS,
    "num_class_embeds": _MORE_INPUTS,
    "encoder_hid_dim": "a model with another text encoder (Kolors, Kandinsky)",
}


def describe_file(path: Path, shapes: Shapes, metadata: dict[str, str]) -> Checkpoint | None:
    """Without a VAE where the file has none."""
    unet = within(shapes, UNET_PREFIX)
    if "input_blocks.0.0.weight" not in unet:
        return None
    schedule = file_schedule(path, shapes, metadata)
    _check_inputs(path, unet["input_blocks.0.0.weight"][1])
    if any(key.endswith("cond_proj.weight") for key in unet):
        raise untrainable(_LCM, path)
    family, configs = _family_and_configs(path, shapes)
    if family != "sdxl" and within(unet, "label_emb."):
        raise untrainable(_MORE_INPUTS, path)
    with suppress(KeyError):
        configs["vae"] = _vae(family, within(shapes, VAE_PREFIX))
    if family == "sd2":
        configs["text_encoder"]["num_hidden_layers"] -= 1  # never read, so diffusers folders leave it out too
    configs["scheduler"] = schedule
    return Checkpoint(str(path), path.name, family, VARIANTS[family].resolution, _text_layers(family, configs), configs)


def check_folder_configs(path: Path) -> None:
    """Refuses a UNet that Tagloom does not train. It needs no weights, so it can come before their download."""
    folder_schedule(path)
    unet = read_json(path / "unet" / "config.json")
    _check_inputs(path, unet.get("in_channels", 4))
    for name, kind in _UNET_EXTRAS.items():
        if unet.get(name):
            raise untrainable(kind, path)


def folder_family(path: Path) -> str | None:
    if not (path / "unet" / "config.json").is_file():
        return None
    unet = read_json(path / "unet" / "config.json")
    if unet.get("addition_embed_type"):
        return "sdxl"
    return "sd2" if unet.get("use_linear_projection") else "sd15"


def describe_folder(path: Path, name: str, family: str) -> Checkpoint:
    unet = read_json(path / "unet" / "config.json")
    parts = ["unet", "vae", *(encoder.part for encoder in VARIANTS[family].encoders)]
    configs = part_configs(path, parts, optional=["vae"])
    configs["scheduler"] = folder_schedule(path)
    size = unet.get("sample_size")
    if isinstance(size, int):
        resolution = max(size * 8, 64)
    else:
        resolution = VARIANTS[family].resolution
    checkpoint = Checkpoint(str(path), name, family, resolution, _text_layers(family, configs), configs)
    return replace(checkpoint, scaled=checkpoint.has_scales())


def vae_part(checkpoint: Checkpoint) -> Part:
    """The latents' scale is the one that the UNet learnt, whichever VAE makes them."""
    own = checkpoint.configs.get("vae", {})
    scale = own.get("scaling_factor", VARIANTS[checkpoint.family].latent_scale)

    def sizes(shapes: Shapes) -> Config:
        return _vae(checkpoint.family, shapes) | {"scaling_factor": scale}

    return Part("VAE", "vae_file", VAE_TELLTALES, sizes)


def _family_and_configs(path: Path, shapes: Shapes) -> tuple[str, dict[str, Config]]:
    """The family whose text encoders fit the UNet. Merging tools leave keys of the others behind."""
    for family, variant in VARIANTS.items():
        try:
            configs = {e.part: sized_clip(e, within(shapes, e.prefix)) for e in variant.encoders}
            unet = _unet(family, within(shapes, UNET_PREFIX))
        except (ValueError, KeyError):
            continue
        if sum(config["hidden_size"] for config in configs.values()) == unet["cross_attention_dim"]:
            return family, configs | {"unet": unet}
    cause = "lacks the text encoder or UNet layers of SD 1.x, SD 2.x or SDXL base"
    raise TagloomError(cause, "Use a complete checkpoint of one of these.", path)


def _text_layers(family: str, configs: dict[str, Config]) -> int:
    return min(whole_depth(family, configs[encoder.part]) for encoder in VARIANTS[family].encoders)


def _check_inputs(path: Path, channels: int) -> None:
    if channels != 4:
        raise TagloomError(f"{path}: an inpainting or editing model. Train on its ordinary version.")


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
        raise KeyError("quant_conv.weight")
    return sized_vae(VARIANTS[family].latent_scale, shapes, latent_channels=4)
