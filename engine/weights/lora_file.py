"""What the header of a LoRA file says of its shape."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import TagloomError
from .listing import Shapes, check_readable, list_weights, shapes_of

DOWN = "lora_down.weight"
UP = "lora_up.weight"
ALPHA = "alpha"
MAGNITUDE = "dora_scale"
PEFT = {DOWN: "lora_A.weight", UP: "lora_B.weight"}  # the other format, which has no alpha
# What kohya, OneTrainer, LyCORIS, peft, diffusers and ComfyUI put before the name of a denoiser's layer.
_PREFIXES = re.compile(
    r"^(lora_unet_|lora_transformer_|lycoris_|base_model_model_|transformer_(?!blocks)|diffusion_model_)+"
)


class LoraShape(NamedTuple):
    """Under the names of the settings. Ranks are the highest of any layer."""

    rank: int
    conv_rank: int
    dora: bool
    train_text_encoder: bool


def split_key(key: str) -> tuple[str, str]:
    """Into the layer's name and the kind of tensor, such as DOWN."""
    words = key.split(".")
    length = 2 if key.endswith(".weight") else 1
    return ".".join(words[:-length]), ".".join(words[-length:])


def bare_layer(name: str) -> str:
    """A layer's name without what trainers differ in: the prefix, and dots or underscores."""
    return _PREFIXES.sub("", name.replace(".", "_"))


def read_lora_shape(path: Path) -> LoraShape:
    shapes = lora_shapes(path)
    downs = [shape for key, shape in shapes.items() if key.endswith(DOWN)]
    ranks = [shape[0] for shape in downs if shape[2:] != [3, 3]]
    conv_ranks = [shape[0] for shape in downs if shape[2:] == [3, 3]]
    return LoraShape(
        rank=max(ranks, default=0),
        conv_rank=max(conv_ranks, default=0),
        dora=any(key.endswith(MAGNITUDE) for key in shapes),
        train_text_encoder=any(key.startswith("lora_te") for key in shapes),
    )


def lora_shapes(path: Path) -> Shapes:
    if not path.is_file() or path.suffix.lower() != ".safetensors":
        raise TagloomError("no such LoRA", "Set initial_lora to a .safetensors file.", path)
    weights = list_weights(path)
    check_readable(weights.values())
    shapes = shapes_of(weights)
    kinds = {split_key(key)[1] for key in shapes}
    by_rows = any(shape[0] > 1 for key, shape in shapes.items() if key.endswith(MAGNITUDE))
    if DOWN not in kinds or kinds - {DOWN, UP, ALPHA, MAGNITUDE} or by_rows:
        remedy = "Use a LoRA, a LoCon, or a DoRA along the input axis."
        raise TagloomError("not a kind of LoRA that Tagloom trains", remedy, path)
    for key in shapes:
        layer = split_key(key)[0]
        if f"{layer}.{DOWN}" not in shapes or f"{layer}.{UP}" not in shapes:
            raise TagloomError(f"its layer {layer} lacks a factor", "Use a complete LoRA.", path)
    return shapes


def factorise(size: int, factor: int) -> tuple[int, int]:
    """LoKr's two numbers with that product, the smaller first: at or below `factor`, or else the most even."""
    if not (factor and size % factor == 0):
        most = min(factor or size, math.isqrt(size))
        factor = next(divisor for divisor in range(most, 0, -1) if size % divisor == 0)
    return min(factor, size // factor), max(factor, size // factor)
