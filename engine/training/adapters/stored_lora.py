"""The layers of a LoRA file."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ...errors import TagloomError
from ...weights.lora_file import ALPHA, DOWN, UP, split_key


class StoredLayer(NamedTuple):
    name: str
    down: Tensor  # [rank, inputs * kernel]
    up: Tensor  # [outputs, rank]
    scale: float  # alpha / rank

    def check_fits(self, weight_shape: Sequence[int]) -> None:
        outputs, *inputs = weight_shape
        if len(self.up) != outputs or self.down.shape[1] != math.prod(inputs):
            raise _misfit(self.name)


def stored_layers(tensors: Mapping[str, Tensor], known: Container[str]) -> Iterator[StoredLayer]:
    """`known` holds the names of the model's layers."""
    for name, kind in map(split_key, tensors):
        if kind != DOWN:
            continue
        if name in known:
            down = tensors[f"{name}.{DOWN}"].float().flatten(1)
            up = tensors[f"{name}.{UP}"].float().flatten(1)
            alpha = float(tensors.get(f"{name}.{ALPHA}", len(down)))
            yield StoredLayer(name, down, up, alpha / len(down))
        elif not name.startswith("lora_te"):  # clip skip may leave such a layer unread
            raise _misfit(name)


def _misfit(name: str) -> TagloomError:
    cause = f"its layer {name}.{DOWN} does not fit this model"
    return TagloomError(cause, "Use the model and the layers that it was trained on.")
