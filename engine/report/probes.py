"""Pairs of captions that differ in one tag, as many as a budget allows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from ..captions.caption import Caption, Piece, split_tags
from ..captions.draft import TagStatus
from ..captions.trigger import whole_word
from ..dataset.caption_set import CaptionSet
from ..dataset.trained_tags import triggers_of
from ..randomness import text_key

_MOST_IMAGES = 2000  # that are looked through for tags
_TRIGGER_IMAGES = 16  # in each round
_TAG_IMAGES = 4


class TagProbe(NamedTuple):
    row: int
    tag: str
    with_tag: Caption
    without_tag: Caption


class Probes(NamedTuple):
    trigger: str  # or else the commonest main prompt
    images: Counter[str]  # of each tag
    chosen: list[TagProbe]


class _Pieces(NamedTuple):
    seen: list[Piece]
    cut: list[Piece]


def choose_probes(captions: CaptionSet, most_captions: int) -> Probes:
    """The trigger comes first, then the commoner tags. Each round gives every tag a few more images."""
    examples = captions.dataset.examples
    own = (row for row, example in enumerate(examples) if not example.caption.regularises)
    rows = sorted(own, key=lambda row: text_key(examples[row].name))[:_MOST_IMAGES]
    drawn = captions.only(examples[row] for row in rows).without_dropout()
    pieces = dict(zip(rows, _pieces_of(drawn), strict=True))
    triggers = triggers_of(captions)
    owners: dict[str, list[int]] = {}
    for row, (seen, cut) in pieces.items():
        named = [word for word in triggers if any(whole_word(word).search(piece.text) for piece in seen)]
        for tag in dict.fromkeys([*named, *(piece.text for piece in (*seen, *cut) if not piece.is_sentence)]):
            owners.setdefault(tag, []).append(row)
    mains = Counter(seen[0].text for seen, _ in pieces.values() if seen and not seen[0].is_sentence)
    trigger = next((tag for tag in (*triggers, *dict(mains.most_common())) if tag in owners), "")
    chosen = []
    distinct: set[tuple[int, Caption]] = set()
    for row, tag in _in_rounds(owners, trigger):
        probe = _probe(captions, row, pieces[row], tag, tag in triggers)
        if not probe:
            continue
        distinct |= {(row, probe.with_tag), (row, probe.without_tag)}
        if len(distinct) > most_captions:
            break
        chosen.append(probe)
    return Probes(trigger, Counter({tag: len(own) for tag, own in owners.items()}), chosen)


def _in_rounds(owners: dict[str, list[int]], trigger: str) -> Iterator[tuple[int, str]]:
    tags = sorted(owners, key=lambda tag: (tag != trigger, -len(owners[tag]), tag))
    for number in count():
        shares = {tag: _TRIGGER_IMAGES if tag == trigger else _TAG_IMAGES for tag in tags}
        tags = [tag for tag in tags if len(owners[tag]) > number * shares[tag]]
        if not tags:
            return
        for tag in tags:
            start = number * shares[tag]
            yield from ((row, tag) for row in owners[tag][start : start + shares[tag]])


def _pieces_of(captions: CaptionSet) -> Iterator[_Pieces]:
    """In one draw of each image."""
    for block in captions.blocks(captions.once()):
        draft = captions.draft(block)
        for numbers, kinds, statuses in zip(draft.pieces, draft.kinds, draft.statuses, strict=True):
            texts = draft.lexicon.texts[numbers]
            is_cut = np.isin(statuses, (TagStatus.CLIPPED, TagStatus.CUT))
            yield _Pieces(*(_split(texts[cells], kinds[cells]) for cells in (statuses == TagStatus.SEEN, is_cut)))


def _split(texts: np.ndarray, kinds: np.ndarray) -> list[Piece]:
    """A main prompt may hold several tags."""
    pieces = (Piece(text, kind=kind) for text, kind in zip(texts.tolist(), kinds.tolist(), strict=True))
    split = []
    for piece in pieces:
        if piece.is_sentence:
            split.append(piece)
        else:
            split += map(Piece, split_tags(piece.text))
    return split


def _probe(captions: CaptionSet, row: int, pieces: _Pieces, tag: str, is_trigger: bool) -> TagProbe | None:
    body = pieces.seen
    if not is_trigger and Piece(tag) not in body:  # it was cut, so others must make room for it
        body = next(_pieces_of(captions.of_prompts([Caption.of([*body[:1], Piece(tag), *body[1:]])]))).seen
    others = [piece for piece in body if piece.text != tag]
    if is_trigger:  # it may stand within a sentence
        others = [piece._replace(text=_without(tag, piece.text)) for piece in others]
    if others != body:
        return TagProbe(row, tag, Caption.of(body), Caption.of(others))
    return None


def _without(trigger: str, text: str) -> str:
    return " ".join(whole_word(trigger).sub("", text).split()).lstrip(", ")


def distinct_captions(probes: Sequence[TagProbe]) -> list[tuple[int, Caption]]:
    """With their images' rows, and those of one image together."""
    pairs = ((probe.row, caption) for probe in probes for caption in (probe.with_tag, probe.without_tag))
    return sorted(dict.fromkeys(pairs), key=lambda pair: pair[0])
