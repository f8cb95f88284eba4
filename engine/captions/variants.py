"""The step that chooses a line and fills in wildcards. It decides what the text is, so it runs before all others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from ..randomness import uniform
from ..settings.captions import VariantSettings
from .caption import JOINER, Caption, clean

_INNERMOST = re.compile(r"\{([^{}|]*\|[^{}]*)\}")
_MAX_NESTING = 8


@dataclass(frozen=True)
class Variants(VariantSettings):
    @property
    def active(self) -> bool:
        return self.one_line or self.wildcards

    def choose(self, caption: Caption, key: int) -> Caption:
        if self.one_line and caption.lines:
            caption = caption.with_text(caption.lines[_choice(len(caption.lines), key, "line", 0)])
        if self.wildcards and "|" in "".join(caption.pieces):
            caption = _fill(caption, key)
        return caption


def _choice(choices: int, key: int, kind: str, number: int) -> int:
    return int(uniform(key, kind, number).item() * choices)


def _fill(caption: Caption, key: int) -> Caption:
    numbers = count()

    def pick(wildcard: re.Match[str]) -> str:
        choices = wildcard[1].split("|")
        return choices[_choice(len(choices), key, "wildcard", next(numbers))]

    def filled(text: str) -> str:
        for _ in range(_MAX_NESTING):
            text, found = _INNERMOST.subn(pick, text)
            if not found:
                break
        return clean(text)

    pieces = []
    for text, weight, joined in _whole_wildcards(caption):
        parts = filled(text).split(",") if joined else [filled(text)]
        pieces += [(part.strip(), weight) for part in parts]
    (main, _), *tags = pieces
    tags = [(tag, weight) for tag, weight in tags if tag]
    texts, weights = tuple(tag for tag, _ in tags), tuple(weight for _, weight in tags)
    return caption.with_text(Caption(main, texts, weights, filled(caption.tail)))


def _whole_wildcards(caption: Caption) -> Iterator[tuple[str, float, bool]]:
    """The main prompt and the tags, with those joined again that a comma inside a wildcard has split."""
    texts, weights = (caption.main, *caption.tags), (1.0, *caption.weights)
    # ends[n] is the last piece that braces opened in piece n reach. A brace that never closes is plain text.
    ends, opened = list(range(len(texts))), []
    for number, text in enumerate(texts):
        for brace in re.findall("[{}]", text):
            if brace == "{":
                opened.append(number)
            elif opened:
                ends[opened.pop()] = number
    start = 0
    while start < len(texts):
        end = start
        while end < (reach := max(ends[start : end + 1])):
            end = reach
        yield JOINER.join(texts[start : end + 1]), weights[start], end > start
        start = end + 1
