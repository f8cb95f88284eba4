"""Many tensors in one allocation.

torch gives each tensor of 1 to 10 MB a part of a 20 MB segment, and returns a segment only when all of it is free. So
weights that are loaded and fused one by one strand up to a fifth of their size, which a CUDA graph cannot use.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

_ALIGNMENT = 512  # as torch's own allocations have
_GROUP_BYTES = 1 << 28  # that are on the card twice while they move


def packed_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT for tensor in tensors)


def new_buffer(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def views_like(tensors: Iterable[Tensor], buffer: Tensor) -> Iterator[Tensor]:
    """Contiguous ones of the same shapes and types, one after another."""
    start = 0
    for tensor in tensors:
        yield buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += packed_bytes([tensor])


def pack(weights: Sequence[Tensor]) -> None:
    """Move them into a few large allocations on their card. In the order of loading, the old ones come free in turn."""
    for group in _groups(weights):
        torch.cuda.empty_cache()
        buffer = new_buffer(packed_bytes(group), group[0].device)
        for weight, view in zip(group, views_like(group, buffer), strict=True):
            weight.data = view.as_strided(weight.shape, weight.stride()).copy_(weight.data)
    torch.cuda.empty_cache()


def _groups(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    group = []
    size = 0
    for weight in weights:
        group.append(weight)
        size += weight.nbytes
        if size >= _GROUP_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group
