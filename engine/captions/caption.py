"""A caption as it was written, before any shuffle or cut."""

import re
from typing import NamedTuple

from ..errors import TagloomError

JOINER = ", "
MAX_TAGS = 2000


class Caption(NamedTuple):
    main: str = ""
    tags: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()  # one for each tag
    tail: str = ""
    weighted: bool = False  # the image's own YAML lists tags
    shuffle: bool | None = None  # a dataset file's say, which overrides the run's
    max_length: int | None = None


def clean(piece: str) -> str:
    """A piece as the model gets it: single spaces, and brackets unescaped as the hosts unescape them."""
    return " ".join(piece.replace("\\(", "(").replace("\\)", ")").replace("\ufeff", "").split())


def split_tags(text: str, separator: str | None = None) -> list[str]:
    pieces = re.split(f"{re.escape(separator)}|[\r\n]" if separator else "[,，\r\n]", text)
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
    return Caption(main, tuple(tags), (1.0,) * len(tags), tail)


def check_tag_count(count: int) -> None:
    if count > MAX_TAGS:
        raise TagloomError(f"more than {MAX_TAGS:,} tags in one caption. Remove some.")
