"""The weights that files hold, under their usual keys and each with its scale. Listing them reads none."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..errors import TagloomError
from .header import TensorEntry, read_header
from .quantisation import Quantisation, quantisations, unreadable_error
from .spellings import usual_key

T = TypeVar("T")


class Weight(NamedTuple):
    path: Path
    entry: TensorEntry
    quantisation: Quantisation


Weights = dict[str, Weight]
Shapes = dict[str, list[int]]


def list_weights(*paths: Path) -> Weights:
    """Of one file, or of its shards. Where a key is there in two spellings, the usual one counts."""
    weights: Weights = {}
    for path in paths:
        header = read_header(path)
        for key, quantisation in quantisations(path, header).items():
            usual = usual_key(key)
            if usual == key or usual not in weights:
                weights[usual] = Weight(path, header.entries[key], quantisation)
    return weights


def shapes_of(weights: Weights) -> Shapes:
    return {key: weight.entry.shape for key, weight in weights.items()}


def within(keyed: Mapping[str, T], prefix: str) -> dict[str, T]:
    return {key.removeprefix(prefix): value for key, value in keyed.items() if key.startswith(prefix)}


def has_scales(weights: Weights) -> bool:
    return any(weight.quantisation.scale for weight in weights.values())


def check_readable(weights: Iterable[Weight]) -> None:
    unreadable = [weight for weight in weights if weight.quantisation.unreadable]
    if unreadable:
        raise unreadable_error({weight.quantisation.unreadable for weight in unreadable}, unreadable[0].path)


def widened_bytes(weights: Weights) -> int:
    """Their size once those in 8 bits have 16."""
    return sum(max(weight.entry.size, 2 * math.prod(weight.entry.shape)) for weight in weights.values())


def weight_files(folder: Path) -> list[Path]:
    """The weights of one part of a diffusers folder, perhaps in shards: the plain ones, else the fp16 ones."""
    files = sorted(folder.glob("[!.]*.safetensors"))
    return [file for file in files if "." not in file.stem] or [file for file in files if ".fp16" in file.stem]


def check_part_folder(folder: Path) -> None:
    """All its shards must be there, and whole."""
    files = weight_files(folder)
    if not files:
        found = "no .safetensors weights"
        if any(folder.glob("*.gguf")):
            found = "only GGUF weights"
        raise TagloomError(f"holds {found}", "Download the whole model as .safetensors files.", folder)
    for file in files:
        read_header(file)
        for shard in _sibling_shards(file):
            if shard not in files:
                raise TagloomError("this shard is missing", "Download the model again.", shard)


def _sibling_shards(file: Path) -> list[Path]:
    shard = re.fullmatch(r"(.+-)(\d+)(-of-(\d{1,5})\..+)", file.name)
    if not shard:
        return []
    numbers = range(1, int(shard[4]) + 1)
    return [file.with_name(shard[1] + str(number).zfill(len(shard[2])) + shard[3]) for number in numbers]


def count_keys(shapes: Shapes, key: Callable[[int], str]) -> int:
    return next(number for number in count() if key(number) not in shapes)
