"""What the header of a LoRA file says of its shape."""

from pathlib import Path
from typing import NamedTuple

from ..errors import TagloomError
from .checkpoint import read_header

DOWN, UP, ALPHA, MAGNITUDE = "lora_down.weight", "lora_up.weight", "alpha", "dora_scale"
PEFT = {DOWN: "lora_A.weight", UP: "lora_B.weight"}  # the other format, which has no alpha


class LoraShape(NamedTuple):
    """Under the names of the settings. Ranks are the highest of any layer."""

    rank: int
    conv_rank: int
    dora: bool
    train_text_encoder: bool


def own_key(key: str) -> str:
    return key.replace(PEFT[DOWN], DOWN).replace(PEFT[UP], UP)


def read_lora_shape(path: Path) -> LoraShape:
    if not path.is_file() or path.suffix.lower() != ".safetensors":
        raise TagloomError("no such LoRA", "Set initial_lora to a .safetensors file.", path)
    shapes = {own_key(key): shape for key, shape in read_header(path)[0].items()}
    kinds = {".".join(key.split(".")[-1 - key.endswith(".weight") :]) for key in shapes}
    by_rows = any(shape[0] > 1 for key, shape in shapes.items() if key.endswith(MAGNITUDE))
    if DOWN not in kinds or kinds - {DOWN, UP, ALPHA, MAGNITUDE} or by_rows:
        remedy = "Use a LoRA, a LoCon, or a DoRA along the input axis."
        raise TagloomError("not a kind of LoRA that Tagloom trains", remedy, path)
    downs = [shape for key, shape in shapes.items() if key.endswith(DOWN)]
    rank, conv_rank = (max((s[0] for s in downs if (s[2:] == [3, 3]) == kind), default=0) for kind in (False, True))
    return LoraShape(rank, conv_rank, MAGNITUDE in kinds, any(key.startswith("lora_te") for key in shapes))
