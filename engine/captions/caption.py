"""A caption as it was written, before any shuffle or cut."""

import re
import string
import sys
import unicodedata
from functools import lru_cache
from typing import Any, NamedTuple

from ..errors import TagloomError

JOINER = ", "
MAX_TAGS = 2000
# Invisible marks go, and the full-width letters and digits of East Asian keyboards become the ones CLIP knows.
_PLAIN = {ord(c) + 0xFEE0: c for c in string.ascii_letters + string.digits} | dict.fromkeys(
    map(ord, "\ufeff\u200b"), ""
)


class Caption(NamedTuple):
    main: str = ""
    tags: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()  # one for each tag
    tail: str = ""
    lines: tuple["Caption", ...] = ()  # of a file with several, each read as a caption of its own
    weighted: bool = False  # the image's own YAML lists tags
    regularises: bool = False  # it shows the class without the subject, so it gets no trigger
    # What dataset files set, under their names there. These override the run's settings.
    shuffle_tags: bool | None = None
    keep_tags: int | None = None
    tag_dropout: float | None = None
    cond_dropout: float | None = None
    max_caption_length: int | None = None

    @property
    def pieces(self) -> list[str]:
        return [piece for piece in (self.main, *self.tags, self.tail) if piece]

    def with_text(self, other: "Caption") -> "Caption":
        return self._replace(main=other.main, tags=other.tags, weights=other.weights, tail=other.tail, lines=())

    def to_json(self) -> dict[str, Any]:
        """Without what is as by default."""
        fields = self._replace(weights=() if self.weights == even(len(self.tags)) else self.weights)._asdict()
        stored = {name: value for name, value in fields.items() if value != self._field_defaults[name]}
        return stored | {"lines": [line.to_json() for line in self.lines]} if self.lines else stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Caption":
        tags = tuple(map(sys.intern, stored.get("tags", ())))
        weights = tuple(stored.get("weights") or even(len(tags)))
        lines = tuple(map(cls.from_json, stored.get("lines", ())))
        return cls(**stored)._replace(tags=tags, weights=weights, lines=lines)


@lru_cache(maxsize=256)
def even(count: int) -> tuple[float, ...]:
    return (1.0,) * count


@lru_cache(maxsize=1 << 16)  # a large dataset repeats a few thousand tags millions of times, and so shares them
def clean(piece: str) -> str:
    """A piece as the model gets it: single spaces, and brackets unescaped as the hosts unescape them."""
    if not piece.isprintable():
        if re.search("[\0\ud800-\udfff]", piece):
            raise TagloomError("garbled text in a caption", "Type it again. If it is a file's name, rename the file.")
        piece = re.sub(r"\x1b\[[\d;]*m|[\x01-\x08\x0e-\x1b\x7f-\x9f]", "", piece)  # a tagger's terminal colours
    piece = unicodedata.normalize("NFC", piece.translate(_PLAIN)) if not piece.isascii() else piece
    return " ".join(piece.replace("\\(", "(").replace("\\)", ")").split())


def split_tags(text: str, separator: str | None = None) -> list[str]:
    pieces = re.split(f"{re.escape(separator)}|\n" if separator else "[,，\n]", text)
    return [piece for piece in map(clean, pieces) if piece]


def _prose(text: str, separator: str | None) -> str:
    """Text that stays in one piece, with its commas as they are."""
    lines = split_tags(text, separator or "\n")
    return JOINER.join(filter(None, (line.strip(",， ") for line in lines)))


def parse_caption(text: str, separator: str | None = None) -> Caption:
    """Read `main prompt, tag, tag` or `head ||| tag, tag ||| tail`."""
    if "|||" in text and separator != "|||":
        head, middle, *rest = text.split("|||")
        main, tags, tail = _prose(head, separator), split_tags(middle, separator), _prose("\n".join(rest), separator)
    else:
        main, *tags = split_tags(text, separator) or [""]
        tail = ""
    check_tag_count(len(tags))
    lines = []
    if "\n" in text.strip():
        filled = [line for line in text.split("\n") if line.strip(",， \t")]
        check_tag_count(len(filled) - 1)
        lines = [parse_caption(line, separator) for line in filled]
    return Caption(main, tuple(tags), even(len(tags)), tail, tuple(lines))


def check_tag_count(count: int) -> None:
    if count > MAX_TAGS:
        raise TagloomError(f"more than {MAX_TAGS:,} tags in one caption", "Remove some.")
