"""Each distinct piece of a dataset's captions, tokenized once."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .caption import with_full_stop
from .tokenizer import COMMA, KEEPS_SPACES, TOKENIZERS

Ints = NDArray[np.int64]
BARE = 0
JOINED = 1
_LEADING = "\0"  # marks the key of a piece that opens its caption


class Lexicon:
    """Pieces by number; 0 is the empty piece. The arrays may be longer than they are filled.

    A piece is tokenized both bare and joined to its comma, because trailing punctuation merges with the comma:
    `(series),` ends in the single token `),`. Strung together, these equal the tokens of the whole caption.
    """

    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = tokenizer
        self._numbers = {"": 0}
        self._token_count = 1
        self.texts: NDArray[np.object_] = np.array([""], object)
        self.characters: Ints = np.zeros(1, np.int64)
        self.lengths: Ints = np.zeros(2, np.int64)  # at 2 * piece + BARE or JOINED
        self.starts: Ints = np.zeros(2, np.int64)  # likewise, into `tokens`
        self.tokens: NDArray[np.int32] = np.zeros(1, np.int32)

    def numbers(self, texts: Iterable[str]) -> Ints:
        texts = list(texts)
        if new := [text for text in dict.fromkeys(texts) if text not in self._numbers]:
            self._add(new)
        return np.fromiter(map(self._numbers.__getitem__, texts), np.int64, len(texts))

    def with_full_stops(self, pieces: Ints) -> Ints:
        distinct, places = np.unique(pieces, return_inverse=True)
        return self.numbers(map(with_full_stop, self.texts[distinct]))[places]

    def mark_leading(self, entries: Ints) -> None:
        """Gives the first column the entries of its pieces with no space before them."""
        if self.tokenizer in KEEPS_SPACES:
            pieces, forms = np.divmod(entries[:, 0], 2)
            distinct, places = np.unique(pieces, return_inverse=True)
            entries[:, 0] = 2 * self.numbers(text and _LEADING + text for text in self.texts[distinct])[places] + forms

    def _add(self, keys: list[str]) -> None:
        count = len(self._numbers)
        texts = [key.removeprefix(_LEADING) for key in keys]
        spaced = texts
        if self.tokenizer in KEEPS_SPACES:
            spaced = [text if key != text else f" {text}" for key, text in zip(keys, texts, strict=True)]
        ids = [form for text in spaced for form in _forms(text, self.tokenizer)]
        lengths = np.fromiter(map(len, ids), np.int64)
        self.texts = _extend(self.texts, count, texts)
        self.characters = _extend(self.characters, count, [len(text) for text in texts])
        self.lengths = _extend(self.lengths, 2 * count, lengths)
        self.starts = _extend(self.starts, 2 * count, self._token_count + np.cumsum(lengths) - lengths)
        self.tokens = _extend(self.tokens, self._token_count, np.fromiter(chain.from_iterable(ids), np.int32))
        self._token_count += int(lengths.sum())
        self._numbers.update(zip(keys, range(count, count + len(texts)), strict=True))


@lru_cache(maxsize=1 << 15)
def _forms(text: str, name: str) -> tuple[list[int], list[int]]:
    tokenizer = TOKENIZERS[name]()
    bare = tokenizer.encode(text).ids
    ends_plainly = name == "clip" and text[-1].isascii() and text[-1].isalnum()
    return bare, [*bare, COMMA] if ends_plainly else tokenizer.encode(text + ",").ids


def _extend(array: NDArray[Any], filled: int, values: Sequence[Any] | NDArray[Any]) -> NDArray[Any]:
    """Grows by doubling, so that adding a few pieces at a time stays linear."""
    if (end := filled + len(values)) > len(array):
        array = np.resize(array, max(end, 2 * len(array)))
    array[filled:end] = values
    return array
