"""The header of a .safetensors file. Only its own bytes are read: the library would map the whole file."""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..errors import TagloomError

ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1),
    **dict.fromkeys(("I16", "F16", "BF16"), 2),
    **dict.fromkeys(("I32", "F32"), 4),
    **dict.fromkeys(("I64", "F64"), 8),
}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_DOWNLOAD_AGAIN = "Download it again."
# How other files begin, with the cause and the remedy.
_OTHER_FORMATS = {
    b"GGUF": ("a GGUF file, which Tagloom does not read", "Use its .safetensors version in bf16, fp16 or fp8."),
    b"PK\x03\x04": ("a pickle (.ckpt, .pt) or a zip archive", "Use its .safetensors version."),
    b"version https://git-lfs": ("a Git LFS pointer, without the weights", "Run git lfs pull, or download the file."),
    b"<!doctype html": ("a web page, saved in place of the weights", "Log in to the site, and download it again."),
}


class TensorEntry(NamedTuple):
    dtype: str  # as the format names it
    shape: list[int]
    offset: int  # from the start of the file
    size: int  # in bytes


class Header(NamedTuple):
    entries: dict[str, TensorEntry]
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """It also makes sure that the file is as long as its header says."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            text = _header_text(file, size, path)
    except OSError as error:
        raise TagloomError(f"cannot be read ({error.strerror})", "Check the name and permissions.", path) from None
    start = _LENGTH_BYTES + len(text)
    try:
        described = json.loads(text)
        metadata = dict(described.pop("__metadata__", None) or {})
        entries = {key: _entry(description, start) for key, description in described.items()}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise TagloomError("its header is damaged", _DOWNLOAD_AGAIN, path) from None
    end = max((entry.offset + entry.size for entry in entries.values()), default=start)
    if size < end:
        raise TagloomError(f"cut short: it has {size:,} of its {end:,} bytes", _DOWNLOAD_AGAIN, path)
    if size > end:
        raise TagloomError(f"damaged: it has {size:,} bytes, and should have {end:,}", _DOWNLOAD_AGAIN, path)
    return Header(entries, metadata)


def _header_text(file: BinaryIO, size: int, path: Path) -> bytes:
    beginning = file.read(32)
    if not beginning:
        raise TagloomError("an empty file", _DOWNLOAD_AGAIN, path)
    length = int.from_bytes(beginning[:_LENGTH_BYTES], "little")
    if length > _LONGEST_HEADER or not beginning[_LENGTH_BYTES:].startswith(b"{"):
        raise _other_format(beginning, path)
    if _LENGTH_BYTES + length > size:
        raise TagloomError(f"cut short: it ends within its header, after {size:,} bytes", _DOWNLOAD_AGAIN, path)
    file.seek(_LENGTH_BYTES)
    return file.read(length)


def _other_format(beginning: bytes, path: Path) -> TagloomError:
    for magic, (cause, remedy) in _OTHER_FORMATS.items():
        if beginning.lower().startswith(magic.lower()):
            return TagloomError(cause, remedy, path)
    return TagloomError("not a checkpoint, nor other weights", "Download it again, or pick another file.", path)


def _entry(description: dict[str, Any], start: int) -> TensorEntry:
    first, last = map(int, description["data_offsets"])
    entry = TensorEntry(str(description["dtype"]), list(map(int, description["shape"])), start + first, last - first)
    if min(first, entry.size, *entry.shape) < 0:
        raise ValueError("a negative size")
    if entry.dtype in ITEM_BYTES and entry.size != math.prod(entry.shape) * ITEM_BYTES[entry.dtype]:
        raise ValueError("the shape and the size differ")
    return entry
