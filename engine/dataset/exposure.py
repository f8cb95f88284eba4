"""How often each tag reaches the model, counted over the very draws that training uses."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..captions.draft import Draft, Role, TagStatus
from ..captions.lexicon import Ints
from ..captions.recipe import CaptionRecipe
from ..files import write_new
from ..phrases import first_few
from .caption_set import CaptionSet

RARELY = 0.5
_SHOWN = 20
_CAUSES = ("unshuffled", "forbidden", "weightless", "tail", "length", "crowded")  # of a cut
_SUMS = ("seen", "positions", "cut", "dropped_out", *_CAUSES)


class TagExposure(NamedTuple):
    tag: str
    images: int
    seen: float  # the share of its images' draws in which it reaches the model whole
    mean_position: float | None  # among the tags, where it is seen; the first is 1


class Exposure(NamedTuple):
    tags: list[TagExposure]  # least seen first
    remedies: dict[str, str]  # for each tag that is rarely seen
    epochs: int
    draws: int
    shortened: int  # draws whose main prompt was cut


def measure_exposure(captions: CaptionSet, epoch: int, epochs: int) -> Exposure:
    tally = _Tally(captions.recipe.limit.room)
    examples = captions.dataset.examples
    draws = np.zeros(len(examples), np.int64)
    shortened = 0
    for number in range(epoch, epoch + epochs):
        picks = captions.picks(number)
        for block in captions.blocks(picks):
            draft = captions.draft(block)
            # Which tags an image has is known after one draw, unless its text varies.
            tally.add(draft, block.rows, captions.varies or not draws[block.rows].all())
            shortened += int(draft.shortened.sum())
        draws += np.bincount(picks.rows, minlength=len(examples))
    rows, tags = tally.owners()
    images = np.bincount(tags).tolist()
    chances = np.bincount(tags, draws[rows]).tolist()
    found = []
    remedies = {}
    for tag, count, chance, totals in zip(tally.numbers, images, chances, tally.sums.T.tolist(), strict=False):
        sums = dict(zip(_SUMS, totals, strict=True))
        position = sums["positions"] / sums["seen"] if sums["seen"] else None
        found.append(TagExposure(tag, count, sums["seen"] / chance, position))
        if found[-1].seen < RARELY:
            remedies[tag] = _remedy(sums, chance, captions.recipe)
    found.sort(key=lambda tag: (tag.seen, -tag.images, tag.tag))
    return Exposure(found, remedies, epochs, int(draws.sum()), shortened)


class _Tally:
    def __init__(self, room: int) -> None:
        self._room = room
        self.numbers: dict[str, int] = {}
        self.sums = np.zeros((len(_SUMS), 1024))
        self._owners: list[Ints] = [np.zeros(0, np.int64)]  # an image's row in the high bits, a tag's number in the low
        self._unmerged = 0

    def add(self, draft: Draft, rows: Ints, note_owners: bool) -> None:
        counted = (draft.roles != Role.MAIN) & draft.real & ~draft.sentences
        # A tag that a caption holds twice counts once, where it fares best.
        draws, columns = np.nonzero(counted)
        pieces, inverse = np.unique(draft.pieces[counted], return_inverse=True)
        order = np.argsort(draft.statuses[counted], kind="stable")
        first = order[np.unique((draws * len(pieces) + inverse)[order], return_index=True)[1]]
        draws = draws[first]
        columns = columns[first]
        known = self.numbers
        numbers = np.array([known.setdefault(text, len(known)) for text in draft.lexicon.texts[pieces]], np.int64)
        if len(known) > self.sums.shape[1]:
            self.sums = np.pad(self.sums, [(0, 0), (0, len(known))])
        seen = draft.statuses == TagStatus.SEEN
        cut = draft.cut
        terms = (
            seen,
            seen * np.cumsum(seen & counted, axis=1),
            cut,
            draft.statuses == TagStatus.DROPPED_OUT,
            cut & (draft.roles == Role.TAG),
            cut & (draft.option("shuffle_tags", 1) == 0),
            cut & (draft.weights == 0),
            cut & (draft.roles == Role.TAIL),
            cut & draft.over_length[:, None],
            cut & (_earliest_ends(draft) > self._room),
        )
        for sums, term in zip(self.sums, terms, strict=True):
            sums[numbers] += np.bincount(inverse[first], term[draws, columns].astype(np.float64), len(pieces))
        if note_owners:
            self._owners.append(rows[draws] << 32 | numbers[inverse[first]])
            self._unmerged += len(draws)
            if self._unmerged > len(self._owners[0]) + 10**6:
                self.owners()

    def owners(self) -> tuple[Ints, Ints]:
        """Each pair of an image and one of its tags, once."""
        pairs = np.sort(np.concatenate(self._owners))
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        self._owners = [pairs]
        self._unmerged = 0
        return pairs >> 32, pairs & (2**32 - 1)


def _earliest_ends(draft: Draft) -> Ints:
    """In tokens: where each tag would end if it stood right behind those that never move."""
    bare, joined = draft.lengths()
    fixed = joined * ((draft.roles <= Role.KEPT) & (draft.statuses <= TagStatus.CUT))
    return np.cumsum(fixed, axis=1) - fixed + bare


def _remedy(sums: dict[str, float], draws: float, recipe: CaptionRecipe) -> str:
    elsewhere = draws - sums["seen"] - sums["cut"] - sums["dropped_out"]
    if elsewhere > max(sums["cut"], sums["dropped_out"]):
        return "It is one of several lines or wildcard choices. Write it into more of them."
    if sums["dropped_out"] >= sums["cut"]:
        return "Dropout leaves it out. Lower tag_dropout or caption_dropout, or hold it with keep_tags."
    room = "shorten the captions"
    if recipe.limit.room < recipe.limit.most:
        room = "raise max_tokens"
    if sums["crowded"] > sums["cut"] / 2:
        return f"It does not fit behind the main prompt and the kept tags. Shorten it or them, or {room}."
    if sums["length"] > sums["cut"] / 2:
        room = "raise max_caption_length in the YAML files"
    for cause, advice in (
        ("tail", "It stands after the second |||, so it is cut first. Move it forward"),
        ("forbidden", "A dataset file sets shuffle_tags to false, so it is always cut. Remove that"),
        ("weightless", "Its weight is 0, so it comes last. Give it a weight"),
    ):
        if sums[cause] > sums["cut"] / 2:
            return f"{advice}, or {room}."
    if recipe.limit.balanced_order:
        return f"The captions are far longer than the limit. Remove tags, or {room}."
    if sums["unshuffled"] > sums["cut"] / 2:
        return f"It stands past the limit, and the order never changes. Turn on shuffle_tags, or {room}."
    return f"It is mostly shuffled past the limit. Turn on balanced_order, raise its weight, or {room}."


def describe_exposure(exposure: Exposure, most: int | None = None) -> Iterator[str]:
    """Lines for people to read: the verdict, then up to `most` tags in a table."""
    yield from exposure_verdict(exposure)
    yield f"\nCounted over {exposure.draws} draws in {exposure.epochs} epochs:\n  seen  images  position  tag"
    for tag in exposure.tags[:most]:
        position = "-" if tag.mean_position is None else f"{tag.mean_position:.1f}"
        yield f"{tag.seen:6.0%}{tag.images:8}{position:>10}  {tag.tag}"
    if most and len(exposure.tags) > most:
        yield f"  and {len(exposure.tags) - most} more"


def exposure_verdict(exposure: Exposure, most: int = _SHOWN) -> Iterator[str]:
    """The rare tags, with their remedies."""
    tags = exposure.tags
    remedies = exposure.remedies
    never = sum(not tag.seen for tag in tags)
    if remedies:
        yield f"Of {len(tags)} tags, {never} are never seen and {len(remedies) - never} in under {RARELY:.0%} of draws."
    else:
        yield f"Each of the {len(tags)} tags is seen in at least {RARELY:.0%} of its images' draws."
    groups: dict[str, list[str]] = {}
    for tag in tags[: len(remedies)]:
        groups.setdefault(remedies[tag.tag], []).append(f"{tag.tag} ({f'{tag.seen:.0%}' if tag.seen else 'never'})")
    for remedy, names in groups.items():
        yield f"\n  {first_few(names, most)}"
        yield f"    {remedy}"
    if exposure.shortened:
        yield f"\nThe main prompt is cut short in {exposure.shortened} draws. Shorten it, or raise max_tokens."


def write_csv(exposure: Exposure, path: Path) -> None:
    table = io.StringIO()
    csv.writer(table).writerows([TagExposure._fields, *(tag._replace(tag=_as_text(tag.tag)) for tag in exposure.tags)])
    write_new(path, table.getvalue(), "utf-8-sig")  # without the mark, Excel misreads UTF-8


def _as_text(tag: str) -> str:
    """A leading apostrophe stops spreadsheets from taking `=_=` for a formula and `16:9` for a time."""
    risky = tag[0] in "=+-@'" or tag.lower() in ("true", "false") or re.fullmatch(r"[\W\d]*\d[\W\deE]*", tag)
    return "'" + tag if risky else tag
