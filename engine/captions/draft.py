"""Many draws at once, as arrays that the recipe's steps reorder and cut."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..randomness import Keys
from .caption import Caption, Kind
from .lexicon import BARE, JOINED, Ints, Lexicon

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]
_OPTIONS = (
    "weighted",
    "regularises",
    "shuffle_tags",
    "keep_tags",
    "tag_dropout",
    "cond_dropout",
    "max_caption_length",
    "use_keep_tags",
)


# Plain numbers, not enums: numpy compares small integers with those several times faster.
class Role:
    MAIN: Final = 0
    KEPT: Final = 1
    TAG: Final = 2  # in written order
    SHUFFLED: Final = 3
    TAIL: Final = 4
    SENTENCE: Final = 5  # other than the main prompt


class TagStatus:
    SEEN: Final = 0
    CLIPPED: Final = 1  # a hard cut falls in or before it
    CUT: Final = 2
    DROPPED_OUT: Final = 3
    ABSENT: Final = 4


class DrawKeys(NamedTuple):
    """For each draw, all that its chance may depend on."""

    draw: Keys  # of the seed, image, epoch and repeat
    image: Keys  # of the seed and image
    turn: Ints  # counts the image's draws over epochs and repeats


@dataclass
class Draft:
    """A row for each draw, a column for each piece. Short rows are filled with absent pieces."""

    lexicon: Lexicon
    keys: DrawKeys
    options: Floats  # [draw, option]; NaN where the dataset does not say
    shortened: Mask  # the main prompt lost words
    over_length: Mask  # max_caption_length, not the token limit, ended the caption
    pieces: Ints
    weights: Floats
    places: NDArray[np.int16]  # where it was written. Chance is keyed by this, so losing a tag reorders no other
    roles: NDArray[np.int8]
    statuses: NDArray[np.int8]
    kinds: NDArray[np.int8]

    @property
    def present(self) -> Mask:
        return self.statuses <= TagStatus.CLIPPED

    @property
    def cut(self) -> Mask:
        return (self.statuses == TagStatus.CUT) | (self.statuses == TagStatus.CLIPPED)

    @property
    def real(self) -> Mask:
        return self.statuses != TagStatus.ABSENT

    @property
    def tags(self) -> Mask:
        return (self.roles > Role.MAIN) & (self.roles < Role.TAIL) & self.real

    @property
    def sentences(self) -> Mask:
        return (self.kinds >= Kind.SENTENCE) & self.real

    def option(self, name: str, default: float | Floats | Mask = 0) -> Floats:
        """A field of each draw's `Caption`, as a column."""
        values = self.options[:, _OPTIONS.index(name), None]
        return np.where(np.isnan(values), default, values)

    def forms(self) -> tuple[Ints, Ints]:
        """Each piece's entry in the lexicon's tables: at a caption's end, and where the next piece follows."""
        last = 2 * self.pieces + BARE
        followed = 2 * self.pieces + JOINED
        if self.kinds.any():
            stopped = (self.kinds == Kind.STOPPED) & self.real
            last[stopped] = 2 * self.lexicon.with_full_stops(self.pieces[stopped]) + BARE
            ends_list = stopped.copy()
            ends_list[:, :-1] &= ~stopped[:, 1:]
            followed = np.where(ends_list | (self.kinds == Kind.SENTENCE), last, followed)
        self.lexicon.mark_leading(last)
        self.lexicon.mark_leading(followed)
        return last, followed

    def entries(self) -> Ints:
        """Each piece's form where it stands now. There must be no gaps."""
        entries, followed = self.forms()
        np.copyto(entries[:, :-1], followed[:, :-1], where=self.present[:, 1:])
        return entries

    def placed_lengths(self) -> Ints:
        entries = self.entries()  # first, since it may grow the lexicon's tables
        return self.lexicon.lengths.take(entries)

    def lengths(self) -> tuple[Ints, Ints]:
        """Each piece's tokens in both its forms."""
        last, followed = self.forms()
        return self.lexicon.lengths.take(last), self.lexicon.lengths.take(followed)

    def sort(self, ranks: NDArray[np.generic]) -> None:
        rows, width = ranks.shape
        order = np.argsort(ranks, axis=1, kind="stable") + np.arange(0, rows * width, width)[:, None]
        for name in ("pieces", "weights", "places", "roles", "statuses", "kinds"):
            setattr(self, name, getattr(self, name).take(order))

    def close_gaps(self) -> None:
        present = self.present
        if (present[:, 1:] > present[:, :-1]).any():
            self.sort(~present)


def row_widths(captions: Iterable[Caption]) -> Ints:
    """Every caption has a cell for its main prompt and one for its tail. Empty ones are absent."""
    return np.array([len(caption.tags) + 2 for caption in captions], np.int64)


class CaptionTable:
    """Captions end to end in flat arrays, from which a draft is gathered without a Python loop."""

    def __init__(self, captions: Sequence[Caption], lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._widths = row_widths(captions)
        self._starts = np.cumsum(self._widths) - self._widths
        self._roles = np.full(self._widths.sum(), Role.TAG, np.int8)
        self._roles[self._starts] = Role.MAIN
        self._roles[self._starts + self._widths - 1] = Role.TAIL
        self._pieces = self._lexicon.numbers(chain.from_iterable((c.main, *c.tags, c.tail) for c in captions))
        self._weights = np.fromiter(chain.from_iterable((1, *c.weights, 1) for c in captions), float, len(self._roles))
        distinct: dict[tuple[object, ...], int] = {}
        rows = [distinct.setdefault(options, len(distinct)) for options in map(attrgetter(*_OPTIONS), captions)]
        self._options = np.array(list(distinct), np.float64)[rows]
        self._kinds = np.zeros_like(self._roles)
        for start, caption in zip(self._starts.tolist(), captions, strict=True):
            if caption.kinds:
                self._kinds[start : start + len(caption.kinds)] = caption.kinds
            if caption.more_mains:
                self._roles[start : start + caption.more_mains + 1] = Role.MAIN
        self._roles[(self._kinds >= Kind.SENTENCE) & (self._roles == Role.TAG)] = Role.SENTENCE

    def draft(self, rows: Ints, keys: DrawKeys) -> Draft:
        widths = self._widths[rows, None]
        places = np.arange(widths.max())
        cells = self._starts[rows, None] + np.minimum(places, widths - 1)
        pieces = self._pieces.take(cells) * (places < widths)
        place_row = places.astype(np.int16)
        statuses = np.where(pieces == 0, np.int8(TagStatus.ABSENT), np.int8(TagStatus.SEEN))
        return Draft(
            self._lexicon,
            keys,
            self._options[rows],
            shortened=np.zeros(len(rows), bool),
            over_length=np.zeros(len(rows), bool),
            pieces=pieces,
            weights=self._weights.take(cells),
            places=np.tile(place_row, (len(rows), 1)),
            roles=self._roles.take(cells),
            statuses=statuses,
            kinds=self._kinds.take(cells),
        )


def draft_of(captions: Sequence[Caption], lexicon: Lexicon) -> Draft:
    """A row for each, for steps that leave nothing to chance."""
    rows = np.arange(len(captions))
    keys = np.zeros(len(rows), np.uint64)
    return CaptionTable(captions, lexicon).draft(rows, DrawKeys(keys, keys, rows))
