"""The step that chooses a line and fills in wildcards. It decides what the text is, so it runs before all others."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from ..randomness import uniform
from ..settings.captions import VariantSettings
from .caption import Caption, Piece, clean, split_tags, written
from .tokenizer import clip_tokenizer

Pick = Callable[[list[str]], str]  # one of a wildcard's choices


@dataclass(frozen=True)
class Variants(VariantSettings):
    def varies(self, caption: Caption) -> bool:
        return self._takes_a_line(caption) or self._has_wildcards(caption)

    def choose(self, caption: Caption, key: int) -> Caption:
        if self._takes_a_line(caption):
            caption = caption.with_text(caption.lines[_choice(len(caption.lines), key, "line", 0)])
        numbers = count()
        return self._filled(caption, lambda choices: choices[_choice(len(choices), key, "wildcard", next(numbers))])

    def longest(self, caption: Caption) -> list[Caption]:
        """Each line that may be drawn, with the longest choice of each wildcard."""
        if self._takes_a_line(caption):
            lines = [caption.with_text(line) for line in caption.lines]
        else:
            lines = [caption]
        return [self._filled(line, lambda choices: max(choices, key=_token_count)) for line in lines]

    def _takes_a_line(self, caption: Caption) -> bool:
        return bool(caption.lines and (self.one_line or caption.one_line))

    def _has_wildcards(self, caption: Caption) -> bool:
        return bool((self.wildcards or caption.wildcards) and re.search(r"\||\{\{", "".join(caption.pieces)))

    def _filled(self, caption: Caption, pick: Pick) -> Caption:
        if not self._has_wildcards(caption):
            return caption
        body = []
        for group in _whole_wildcards(caption.body):
            plain = [piece if piece.is_sentence else Piece(piece.text) for piece in group]
            text = clean(self._fill(written(plain), pick))
            if len(group) > 1 and not any(piece.is_sentence for piece in group):
                first, *others = self._split(text)
                body.append(group[0]._replace(text=first))
                body += [group[0]._replace(text=other, is_main=False) for other in others]
            else:
                body.append(group[0]._replace(text=text, kind=group[-1].kind))
        return caption.with_text(Caption.of(body, clean(self._fill(caption.tail, pick))))

    @staticmethod
    def _split(text: str) -> list[str]:
        return split_tags(text) or [""]

    @staticmethod
    def _fill(text: str, pick: Pick) -> str:
        """Braces without a bar are text, and so are those that never close. `{{a}}` is kohya's way to write `{a}`."""
        if "{" not in text:
            return text
        opened: list[list[list[str]]] = [[[]]]  # for each open brace its choices, and for each of those its parts
        for part in re.split(r"(\{\{[^{}]*\}\}|[{|}])", text):
            if part == "{":
                opened.append([[]])
            elif part == "|" and len(opened) > 1:
                opened[-1].append([])
            elif part == "}" and len(opened) > 1:
                choices = list(map("".join, opened.pop()))
                if len(choices) > 1:
                    chosen = pick(choices)
                else:
                    chosen = "{" + choices[0] + "}"
                opened[-1][-1].append(chosen)
            else:
                opened[-1][-1].append(part[1:-1] if part.startswith("{{") else part)
        return "{".join("|".join(map("".join, choices)) for choices in opened)


def _choice(choices: int, key: int, kind: str, number: int) -> int:
    return int(uniform(key, kind, number).item() * choices)


def _token_count(text: str) -> int:
    return len(clip_tokenizer().encode(text))


def _whole_wildcards(body: list[Piece]) -> Iterator[list[Piece]]:
    """The pieces, with those together again that a comma inside a wildcard has split."""
    # ends[n] is the last piece that braces opened in piece n reach. A brace that never closes is plain text.
    ends = list(range(len(body)))
    opened = []
    for number, piece in enumerate(body):
        for brace in re.findall("[{}]", piece.text):
            if brace == "{":
                opened.append(number)
            elif opened:
                ends[opened.pop()] = number
    start = 0
    while start < len(body):
        end = start
        while end < (reach := max(ends[start : end + 1])):
            end = reach
        yield body[start : end + 1]
        start = end + 1
