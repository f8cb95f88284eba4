"""Where a network's tensors lie in a file of another layout. One map serves reading and writing."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .listing import Weights
from .places import KeyMap, Place
from .reading import read_weight


class MissingWeight(KeyError):
    pass


def read_mapped(weights: Weights, expected: Mapping[str, Tensor], key_map: KeyMap) -> Iterator[tuple[str, Tensor]]:
    """Each tensor from its place in the original layout, or else under its own name, as diffusers stores it."""
    for name, like in expected.items():
        place = key_map(name)
        if place.key not in weights:
            if name not in weights:
                raise MissingWeight(place.key)
            place = Place(name)
        if place.start is None:
            rows = None
        else:
            rows = range(place.start, place.start + len(like))
        yield name, turned(read_weight(weights[place.key], rows), place)


def in_original_layout(tensors: Mapping[str, Tensor], key_map: KeyMap) -> dict[str, Tensor]:
    stacks: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors.items():
        place = key_map(name)
        if place.flat:
            stored = tensor.detach().flatten()
        else:
            stored = turned(tensor.detach(), place)
        stacks.setdefault(place.key, {})[place.start or 0] = stored.contiguous()
    return {key: _stacked(stacks.pop(key)) for key in list(stacks)}


def turned(tensor: Tensor, place: Place) -> Tensor:
    """From either layout to the other."""
    if place.transposed:
        return tensor.T
    if place.swapped:
        return torch.cat(tensor.chunk(2)[::-1])
    return tensor


def _stacked(pieces: dict[int, Tensor]) -> Tensor:
    if len(pieces) == 1:
        return pieces.popitem()[1]
    return torch.cat([pieces[start] for start in sorted(pieces)])
