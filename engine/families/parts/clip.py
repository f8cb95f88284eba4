"""CLIP text encoders: their sizes and their keys."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...captions.tokenizer import END, START
from ...weights.listing import Shapes, count_keys
from ...weights.places import Place, renamed
from ..checkpoint import Config
from ..part import Size, whole_layers

_L_WIDTH = 768  # the demo's is narrower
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


@dataclass(frozen=True)
class Encoder:
    part: str
    prefix: str  # in a single file
    lora_prefix: str
    open_clip: bool = False  # other key names and activation, and it pads with 0
    pooled: bool = False


def clip_config(encoder: Encoder, width: int, layers: int, inner: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "projection_dim": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": max(width // 64, 1),
        "hidden_act": "gelu" if encoder.open_clip else "quick_gelu",
        "bos_token_id": START,
        "eos_token_id": END,
    }


def sized_clip(encoder: Encoder, shapes: Shapes) -> Config:
    key = "text_model.encoder.layers.{}.mlp.fc1.weight"
    if encoder.open_clip:
        key = "transformer.resblocks.{}.mlp.c_fc.weight"
    inner, width = shapes[key.format(0)]
    return clip_config(encoder, width, count_keys(shapes, key.format), inner)


def compare_clip_l(shapes: Shapes) -> Iterator[Size]:
    vocabulary, width = shapes["text_model.embeddings.token_embedding.weight"]
    yield Size("tokens in its vocabulary", vocabulary, END + 1)
    yield Size("places for tokens", shapes["text_model.embeddings.position_embedding.weight"][0], 77)
    if width == _L_WIDTH:
        yield Size("layers", whole_layers(shapes, "text_model.encoder.layers.{}."), 12)
        yield Size("feed-forward channels", shapes["text_model.encoder.layers.0.mlp.fc1.weight"][0], 3072)
    yield Size("channels in its last norm", shapes["text_model.final_layer_norm.weight"][0], width)


def clip_place(encoder: Encoder, config: Config, name: str) -> Place:
    if not encoder.open_clip:
        return Place(name)
    if name == "text_projection.weight":
        return Place("text_projection", transposed=True)
    key = renamed(name, _OPEN_CLIP)
    if shared := re.fullmatch(r"(.+)\.([qkv])_proj\.(weight|bias)", key):
        return Place(f"{shared[1]}.in_proj_{shared[3]}", "qkv".index(shared[2]) * config["hidden_size"])
    return Place(key)
