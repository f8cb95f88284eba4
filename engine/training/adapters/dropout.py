"""Dropout as a pure function of each image's key: the same in a replay, a recomputation and a resumed run."""

import torch
from torch import Tensor

_LOW_BITS = (1 << 32) - 1
_MULTIPLIER = 0x45D9F3B  # Mueller's integer hash. Small enough that no product overflows


def hashed(keys: Tensor, count: int, salt: int = 0) -> Tensor:
    """[image, count] numbers of 32 bits, from keys [image]."""
    places = _mixed(torch.arange(count, device=keys.device) + salt * 0x9E3779B1 & _LOW_BITS)
    return _mixed(keys[:, None] ^ places)


def kept(keys: Tensor, count: int, chance: float, salt: int = 0) -> Tensor:
    """[image, count], each False with that chance."""
    return hashed(keys, count, salt) >= int(chance * _LOW_BITS)


def _mixed(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * _MULTIPLIER & _LOW_BITS
    x = (x ^ (x >> 16)) * _MULTIPLIER & _LOW_BITS
    return x ^ (x >> 16)
