"""Where each diffusers tensor lives in a single-file checkpoint. Loading and export both use this map."""

import re
from typing import NamedTuple

from ...weights.spellings import usual_key
from ..checkpoint import Checkpoint, Config, renamed
from .variants import VARIANTS, Encoder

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
_VAE = {
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.attentions.0": "mid.attn_1",
    "mid_block.resnets.1": "mid.block_2",
    "down_blocks": "down",
    "resnets": "block",
    "downsamplers.0": "downsample",
    "upsamplers.0": "upsample",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
}
_OPEN_CLIP = {
    "text_model.embeddings.token_embedding": "token_embedding",
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.final_layer_norm": "ln_final",
    "text_model.encoder.layers": "transformer.resblocks",
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
}


class Slot(NamedTuple):
    key: str  # without the part's prefix
    third: int | None = None  # query, key and value share one tensor
    transposed: bool = False


def slot(checkpoint: Checkpoint, part: str, name: str) -> Slot:
    if part == "unet":
        return Slot(unet_key(checkpoint.configs[part], name))
    if part == "vae":
        return Slot(vae_key(checkpoint.configs[part], name))
    return _clip_slot(next(e for e in VARIANTS[checkpoint.family].encoders if e.part == part), name)


def current_name(part: str, name: str) -> str:
    """A diffusers folder's tensor name in one spelling, whichever library versions saved it."""
    return name if part == "unet" else usual_key(name)


def unet_key(config: Config, name: str) -> str:
    if ".resnets." in name:
        name = renamed(name, _RESNET)
    block = re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)\.(.+)", name)
    if not block:
        return renamed(name, _UNET)
    side, level, kind, layer, rest = block[1], int(block[2]), block[3], int(block[4]), block[5]
    stride = config["layers_per_block"] + 1
    if kind == "downsamplers":
        return f"input_blocks.{(level + 1) * stride}.0.{renamed(rest, {'conv': 'op'})}"
    if kind == "upsamplers":
        place = 2 if "Attn" in config["up_block_types"][level] else 1
        return f"output_blocks.{(level + 1) * stride - 1}.{place}.{rest}"
    number = level * stride + layer
    start = f"input_blocks.{number + 1}" if side == "down" else f"output_blocks.{number}"
    return f"{start}.{int(kind == 'attentions')}.{rest}"


def vae_key(config: Config, name: str) -> str:
    """A key of the original layout stays as it is."""
    last = len(config["block_out_channels"]) - 1
    return re.sub(r"up_blocks\.(\d+)", lambda level: f"up.{last - int(level[1])}", renamed(name, _VAE))


def _clip_slot(encoder: Encoder, name: str) -> Slot:
    if not encoder.open_clip:
        return Slot(name)
    if name == "text_projection.weight":
        return Slot("text_projection", transposed=True)
    key = renamed(name, _OPEN_CLIP)
    if shared := re.fullmatch(r"(.+)\.([qkv])_proj\.(weight|bias)", key):
        return Slot(f"{shared[1]}.in_proj_{shared[3]}", third="qkv".index(shared[2]))
    return Slot(key)
