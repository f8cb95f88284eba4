"""The words of a key map, which need no torch. key_map.py reads and writes by them."""

from collections.abc import Callable
from typing import NamedTuple


class Place(NamedTuple):
    """Where a tensor lies in a file of the original layout."""

    key: str  # without the part's prefix
    start: int | None = None  # its first row, where several are stacked under one key
    swapped: bool = False  # its two halves change places
    transposed: bool = False
    flat: bool = False  # a table that is stored as one row


KeyMap = Callable[[str], Place]  # from a tensor's name in the network


def renamed(name: str, words: dict[str, str]) -> str:
    name = f".{name}."
    for old, new in words.items():
        name = name.replace(f".{old}.", f".{new}.")
    return name[1:-1]
