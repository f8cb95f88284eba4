"""Keyed randomness: every random choice is a pure function of a 64-bit key.

Stored runs resume on these numbers, so they must never change.
"""

from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.uint64]


def text_key(text: str) -> int:
    return int.from_bytes(blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest(), "little")


def _mix(keys: Keys) -> Keys:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys ^= keys >> np.uint64(30)
    keys *= np.uint64(0xBF58476D1CE4E5B9)
    keys ^= keys >> np.uint64(27)
    keys *= np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    return keys


def derive(*parts: str | ArrayLike) -> Keys:
    """Fold words, numbers and arrays of numbers into keys. Arrays broadcast."""
    keys = np.zeros(1, np.uint64)
    for part in parts:
        numbers = text_key(part) if isinstance(part, str) else part
        keys = _mix(keys ^ np.asarray(numbers, np.uint64))
    return keys


def uniform(*parts: str | ArrayLike) -> NDArray[np.float64]:
    """One number strictly between 0 and 1 for each key that `derive` gives."""
    return ((derive(*parts) >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def generator(*parts: str | ArrayLike) -> np.random.Generator:
    """For bulk numbers such as noise. It runs on the CPU, so every device trains on the same ones."""
    return np.random.Generator(np.random.PCG64(derive(*parts).item()))
