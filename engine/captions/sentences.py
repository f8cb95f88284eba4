"""Finding the sentences in a caption that may also hold tags. docs/captions.md gives the rules."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

TRIGGER_PLACE = "[trigger]"
_WORDS = 5  # in a row without a comma. Tags are shorter
_WORDS_AMONG_PROSE = 3
_IDEOGRAPHS = re.compile(r"[\u3040-\u9fff]{8}")  # as much, in scripts without spaces
_LONGEST_OPENING = 4  # clauses, as in "Tired, cold, and wet, Anna waits for the tram."
_CLOSERS = "\"'”’)]*"
_BREAK = re.compile(
    r"(?<=[^\s,，.!?])(?:\.{1,3}[\"'”’)\]*]{0,3}(?=[\s,]|$)|[!?]{1,3}[\"'”’)\]*]{0,3}(?=\s|$)|[。！？][”」]?)|\n"
)
# What ends in one of these may go on: an initial, an abbreviation or a quotation.
_MAY_GO_ON = re.compile(r"(\b[A-Z]|\.[a-z]|\b(Mrs?|Ms|Dr|St|Mt|No|Jr|Sr|Inc|Co|vs|etc|approx))\.$")
_GAP = re.compile(r"[\s,，]*")


class Span(NamedTuple):
    start: int
    end: int


def find_sentences(text: str, commas: re.Pattern[str]) -> list[Span]:
    """`commas` matches what would separate tags."""
    if text.isascii() and text.islower() and TRIGGER_PLACE not in text:
        return []
    spans = list(_spans(text))
    starts = [_sentence_start(text, span, commas) for span in spans]
    if all(start is None for start in starts):
        return []
    for number, span in enumerate(spans):
        follows_prose = number > 0 and starts[number - 1] is not None
        if starts[number] is None and _goes_with_prose(text[span.start : span.end], commas, follows_prose):
            starts[number] = span.start
    return [Span(start, span.end) for start, span in zip(starts, spans, strict=True) if start is not None]


def is_closed(text: str) -> bool:
    return text.rstrip(_CLOSERS + "」").endswith(tuple(".!?。！？"))


def _spans(text: str) -> Iterator[Span]:
    """The text in parts, each of which ends where a sentence could."""
    held: Span | None = None
    for span in _raw_spans(text):
        if held and _goes_on(text, held, span):
            held = Span(held.start, span.end)
            continue
        if held:
            yield held
        held = span
    if held:
        yield held


def _raw_spans(text: str) -> Iterator[Span]:
    start = 0
    for end in [*(found.end() for found in _BREAK.finditer(text)), len(text)]:
        gap = _GAP.match(text, start, end)
        assert gap
        if words := text[gap.end() : end].rstrip():
            yield Span(gap.end(), gap.end() + len(words))
        start = end


def _goes_on(text: str, earlier: Span, later: Span) -> bool:
    ending = text[max(earlier.start, earlier.end - 10) : earlier.end]
    following = text[later.start : later.end]
    if not is_closed(ending):  # a line ends here
        return not _opens(following)
    if not is_closed(following):
        return False
    if ending.endswith((*_CLOSERS, "...")):
        return following[0].islower()
    return bool(_MAY_GO_ON.search(ending)) and _opens(text[earlier.start : earlier.start + 12])


def _sentence_start(text: str, span: Span, commas: re.Pattern[str]) -> int | None:
    """Tags may stand before it, as in "ohwx, 1girl, A woman sits on a bench." """
    words = text[span.start : span.end]
    if not is_closed(words):
        return None
    clauses = commas.split(words)
    openings = [number for number, clause in enumerate(clauses) if _opens(clause)]
    if not openings:
        return None
    long = next((n for n in range(openings[0], len(clauses)) if _is_long(clauses[n], _WORDS)), None)
    if long is None:
        return None
    if openings[0] == 0:
        return span.start
    # A capital far ahead of the first long clause is rather a name among the tags.
    openings = [number for number in openings if number <= long]
    first = next((number for number in openings if long - number <= _LONGEST_OPENING), openings[-1])
    return span.start + [found.end() for found in commas.finditer(words)][first - 1]


def _goes_with_prose(words: str, commas: re.Pattern[str], follows_prose: bool) -> bool:
    """Beside real sentences, "It is night." is one too, and so is a last one that a captioner broke off."""
    if not _opens(words):
        return False
    clauses = commas.split(words)
    if is_closed(words) and len(clauses) == 1:
        return True
    fewest = _WORDS_AMONG_PROSE if is_closed(words) else _WORDS
    return follows_prose and any(_is_long(clause, fewest) for clause in clauses)


def _opens(words: str) -> bool:
    """Whether it starts with a capital, or with a letter of a script that has none."""
    words = words.lstrip().lstrip(" \"'“‘(*")
    return words.startswith(TRIGGER_PLACE) or (bool(words) and unicodedata.category(words[0]) in ("Lu", "Lo"))


def _is_long(clause: str, fewest: int) -> bool:
    return len(clause.split()) >= fewest or bool(_IDEOGRAPHS.search(clause))
