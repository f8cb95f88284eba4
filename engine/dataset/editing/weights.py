"""Weights as people type them behind a tag."""

import re

from ..formats.yaml_captions import WEIGHT
from .comma_list import CaptionEntry, CommaList

_NUMBER = r"([-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)"
_SMALL_NUMBER = r"(-?(?:\d(?:[.,]\d+)?|[.,]\d+))"
_FRACTION = r"(-?\d?[.,]\d+)"
_WEIGHTED = [
    re.compile(pattern)
    for pattern in (
        rf"(.*\S) +\* *{_NUMBER}",  # red hair * 2
        rf"(.*[^\d\s]) +× *{_NUMBER}",  # but a size in pixels is a tag
        rf"(.*[^\W\d]\W?)[*×] *{_NUMBER}",  # red hair*2, but not 2*3
        rf"\((.*[^\W\d].*?) *: *{_SMALL_NUMBER}\)",  # (sunset:1.3)
        rf"(.*[^\W\d]{{3}}\W?) *: +{_SMALL_NUMBER}",  # outdoors: 3, but not year: 2020
        rf"(.*[^\W\d]{{3}}\W?) *: *{_FRACTION}",  # sunset:1.3, but not score:9
    )
]
_DECIMAL_COMMA = re.compile(r"((?:[*×]|[^\W\d] *:) *-?\d),(?=\d\d?\)? *(?:,|$))")
_BRACKETED_LIST = re.compile(rf"(?<![^\s,])\(([^():]*,[^():]*): *{_SMALL_NUMBER}\)")


def find_weight(text: str) -> re.Match[str] | None:
    """Its groups are the tag and the number."""
    return next(filter(None, (pattern.fullmatch(text) for pattern in _WEIGHTED)), None)


def typed_entries(text: str, separator: str | None, keep_sentences: bool) -> list[CaptionEntry]:
    """Each with the weight that was typed behind it, and no place."""
    pointed = _DECIMAL_COMMA.sub(r"\1.", text)
    if not any(find_weight(entry.written) for entry in CommaList(pointed, separator, keep_sentences).entries):
        pointed = text
    text = _BRACKETED_LIST.sub(_weighted_one_by_one, pointed)
    entries = []
    for entry in CommaList(text, separator, keep_sentences).entries:
        if found := find_weight(entry.written):
            entries.append(CaptionEntry(found[1], None, WEIGHT.parse(found[2]), entry.is_sentence))
        else:
            entries.append(entry._replace(place=None))
    return entries


def _weighted_one_by_one(brackets: re.Match[str]) -> str:
    return ", ".join(f"{tag.strip()} * {brackets[2]}" for tag in brackets[1].split(",") if tag.strip())
