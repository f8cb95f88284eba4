"""Many draws at once, as arrays that the recipe's steps reorder and cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ..randomness import Keys
from .caption import Caption
from .lexicon import Ints, Lexicon

Mask = NDArray[np.bool_]


class Role(IntEnum):
    MAIN = 0
    KEPT = 1
    TAG = 2
    SHUFFLED = 3
    TAIL = 4


class Fate(IntEnum):
    SEEN = 0
    CLIPPED = 1  # a hard cut falls in or before it
    CUT = 2
    ABSENT = 3


@dataclass
class Draft:
    """A row for each draw, a column for each piece. Short rows are filled with absent pieces."""

    lexicon: Lexicon
    keys: Keys
    weighted: Mask
    always_shuffled: Mask
    never_shuffled: Mask
    max_lengths: Ints
    shortened: Mask  # the main prompt lost words
    pieces: Ints
    weights: NDArray[np.float64]
    places: Ints  # where a piece was written. Chance is keyed by it, so losing one tag does not reorder the others
    roles: NDArray[np.int8]
    fates: NDArray[np.int8]

    @property
    def present(self) -> Mask:
        return self.fates <= Fate.CLIPPED

    def sort(self, ranks: NDArray[np.generic]) -> None:
        rows, width = ranks.shape
        order = np.argsort(ranks, axis=1, kind="stable") + np.arange(0, rows * width, width)[:, None]
        self.pieces, self.weights, self.places = (
            self.pieces.take(order),
            self.weights.take(order),
            self.places.take(order),
        )
        self.roles, self.fates = self.roles.take(order), self.fates.take(order)

    def close_gaps(self) -> None:
        present = self.present
        if (present[:, 1:] > present[:, :-1]).any():
            self.sort(~present)


class CaptionTable:
    """Captions end to end in flat arrays, from which a draft is gathered without a Python loop."""

    def __init__(self, captions: Sequence[Caption]) -> None:
        self.lexicon = Lexicon()
        # Every caption has a cell for its main prompt and one for its tail. Empty ones are absent.
        self.widths: Ints = np.array([len(c.tags) + 2 for c in captions], np.int64)
        self._starts = np.cumsum(self.widths) - self.widths
        self._pieces = self.lexicon.numbers(text for c in captions for text in (c.main, *c.tags, c.tail))
        self._weights = np.fromiter((weight for c in captions for weight in (1, *c.weights, 1)), np.float64)
        self._roles = np.full(len(self._pieces), Role.TAG, np.int8)
        self._roles[self._starts] = Role.MAIN
        self._roles[self._starts + self.widths - 1] = Role.TAIL
        self._weighted = np.array([c.weighted for c in captions], bool)
        self._always = np.array([c.shuffle is True for c in captions], bool)
        self._never = np.array([c.shuffle is False for c in captions], bool)
        self._max_lengths = np.array([c.max_length or 2**62 for c in captions], np.int64)

    def draft(self, rows: Ints, keys: Keys) -> Draft:
        widths = self.widths[rows, None]
        places = np.arange(widths.max())
        cells = self._starts[rows, None] + np.minimum(places, widths - 1)
        pieces = self._pieces.take(cells) * (places < widths)
        return Draft(
            self.lexicon,
            keys,
            weighted=self._weighted[rows],
            always_shuffled=self._always[rows],
            never_shuffled=self._never[rows],
            max_lengths=self._max_lengths[rows],
            shortened=np.zeros(len(rows), bool),
            pieces=pieces,
            weights=self._weights.take(cells),
            places=np.tile(places, (len(rows), 1)),
            roles=self._roles.take(cells),
            fates=(pieces == 0) * np.int8(Fate.ABSENT),
        )
