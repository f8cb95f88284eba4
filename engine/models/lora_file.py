"""What the header of a LoRA file in kohya's format says of its shape."""

from pathlib import Path
from typing import NamedTuple

from ..errors import TagloomError
from .finder import read_header

DOWN, UP, ALPHA, MAGNITUDE = "lora_down.weight", "lora_up.weight", "alpha", "dora_scale"


class LoraShape(NamedTuple):
    """Under the names of the settings. Ranks are the highest of any layer."""

    rank: int
    conv_rank: int
    dora: bool
    train_text_encoder: bool


def read_lora_shape(path: Path) -> LoraShape:
    if not path.is_file() or path.suffix.lower() != ".safetensors":
        raise TagloomError("no such LoRA", "Set initial_lora to a .safetensors file.", path)
    shapes = read_header(path)[0]
    kinds = {key.partition(".")[2] for key in shapes}
    by_rows = any(shape[0] > 1 for key, shape in shapes.items() if key.endswith(MAGNITUDE))
    if DOWN not in kinds or kinds - {DOWN, UP, ALPHA, MAGNITUDE} or by_rows:
        remedy = "Use a LoRA, a LoCon, or a DoRA along the input axis, in kohya's format."
        raise TagloomError("not a kind of LoRA that Tagloom trains", remedy, path)
    downs = [shape for key, shape in shapes.items() if key.endswith(DOWN)]
    rank, conv_rank = (max((s[0] for s in downs if (s[2:] == [3, 3]) == kind), default=0) for kind in (False, True))
    return LoraShape(rank, conv_rank, MAGNITUDE in kinds, any(key.startswith("lora_te") for key in shapes))
