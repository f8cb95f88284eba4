"""Each distinct piece of a dataset's captions, tokenized once."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from .tokenizer import clip_tokenizer

Ints = NDArray[np.int64]
BARE, JOINED = 0, 1


class Lexicon:
    """Pieces by number; 0 is the empty piece.

    A piece is tokenized both bare and joined to its comma, because trailing punctuation merges with the comma:
    `(series),` ends in the single token `),`. Strung together, these equal the tokens of the whole caption.
    """

    def __init__(self) -> None:
        self.texts = [""]
        self._numbers = {"": 0}
        self.characters: Ints = np.zeros(1, np.int64)
        self.lengths: Ints = np.zeros((2, 1), np.int64)  # [BARE or JOINED, piece]
        self.starts: Ints = np.zeros((2, 1), np.int64)  # into `tokens`
        self.tokens: NDArray[np.int32] = np.zeros(1, np.int32)

    def numbers(self, texts: Iterable[str]) -> Ints:
        known = self._numbers
        numbers = np.fromiter((known.setdefault(text, len(known)) for text in texts), np.int64)
        if len(known) > len(self.texts):
            self._tokenize(list(known)[len(self.texts) :])
        return numbers

    def _tokenize(self, texts: list[str]) -> None:
        tokenizer = clip_tokenizer()
        ids = [tokenizer.encode(text + comma).ids for comma in ("", ",") for text in texts]
        lengths = np.fromiter(map(len, ids), np.int64)
        starts = len(self.tokens) + np.cumsum(lengths) - lengths
        self.texts += texts
        self.characters = np.append(self.characters, [len(text) for text in texts])
        self.lengths = np.append(self.lengths, lengths.reshape(2, -1), axis=1)
        self.starts = np.append(self.starts, starts.reshape(2, -1), axis=1)
        self.tokens = np.append(self.tokens, np.fromiter(chain.from_iterable(ids), np.int32))
