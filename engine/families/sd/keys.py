"""Where each diffusers tensor lives in a single-file checkpoint. Loading and export both use this map."""

import re

from ...weights.places import Place, renamed
from ...weights.spellings import usual_key
from ..checkpoint import Checkpoint, Config
from ..parts.clip import clip_place
from ..parts.vae import vae_key
from .variants import VARIANTS

_UNET = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}


def sd_place(checkpoint: Checkpoint, part: str, name: str) -> Place:
    config = checkpoint.configs[part]
    if part == "unet":
        return Place(unet_key(config, name))
    if part == "vae":
        return Place(vae_key(config, name))
    encoder = next(encoder for encoder in VARIANTS[checkpoint.family].encoders if encoder.part == part)
    return clip_place(encoder, config, name)


def current_name(part: str, name: str) -> str:
    """A diffusers folder's tensor name in one spelling, whichever library versions saved it."""
    return name if part == "unet" else usual_key(name)


def unet_key(config: Config, name: str) -> str:
    if ".resnets." in name:
        name = renamed(name, _RESNET)
    block = re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)\.(.+)", name)
    if not block:
        return renamed(name, _UNET)
    side, kind, rest = block.group(1, 3, 5)
    level = int(block[2])
    layer = int(block[4])
    stride = config["layers_per_block"] + 1
    if kind == "downsamplers":
        return f"input_blocks.{(level + 1) * stride}.0.{renamed(rest, {'conv': 'op'})}"
    if kind == "upsamplers":
        place = 2 if "Attn" in config["up_block_types"][level] else 1
        return f"output_blocks.{(level + 1) * stride - 1}.{place}.{rest}"
    number = level * stride + layer
    if side == "down":
        start = f"input_blocks.{number + 1}"
    else:
        start = f"output_blocks.{number}"
    return f"{start}.{1 if kind == 'attentions' else 0}.{rest}"
