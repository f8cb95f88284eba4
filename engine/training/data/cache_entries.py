"""Files of the latent cache. Each holds a checksum, since a power cut or a bad disk can leave a sound header."""

import os
import zlib
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from ...files import publishing

Arrays = dict[str, np.ndarray]
_CHECKSUM = "crc32"


def write_entry(path: Path, arrays: Arrays) -> None:
    with publishing(path) as scratch:
        scratch.write_bytes(save(arrays | {_CHECKSUM: np.array([_checksum(path, arrays)], np.int64)}))


def read_entry(path: Path) -> Arrays | None:
    """None where it is missing or damaged."""
    arrays = _read(path)
    checksum = arrays.pop(_CHECKSUM, None)
    if checksum is not None and checksum.tolist() == [_checksum(path, arrays)]:
        return arrays
    return None


def read_unsummed_entry(path: Path) -> Arrays | None:
    """Of the cache's first version, in which only gross damage shows."""
    arrays = _read(path)
    is_sound = all(array.any() and np.abs(array).max() < 1e4 for array in arrays.values())
    return arrays if arrays and is_sound else None


def is_whole(path: Path) -> bool:
    """It also marks the file as used now."""
    if read_entry(path) is None:
        return False
    os.utime(path)
    return True


def _read(path: Path) -> Arrays:
    try:
        return load(path.read_bytes())
    except (OSError, SafetensorError, KeyError, ValueError):
        return {}


def _checksum(path: Path, arrays: Arrays) -> int:
    """Of the name too, which says what the content must be."""
    checksum = zlib.crc32(path.name.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
