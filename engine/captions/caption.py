"""A caption as it was written, before any shuffle or cut."""

import re
import string
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

from ..errors import TagloomError
from .grammar import has_grammar
from .markers import blank_markers
from .sentences import SENTENCE_END, find_sentences, is_closed

JOINER = ", "
BARS = "|||"
MAX_TAGS = 2000
# Invisible marks go, and the full-width letters and digits of East Asian keyboards become the ones CLIP knows.
_PLAIN = {ord(c) + 0xFEE0: c for c in string.ascii_letters + string.digits} | dict.fromkeys(
    map(ord, "\ufeff\u200b"), ""
)


# A comma within a number such as 1,200 separates nothing.
_COMMAS = re.compile(r"[,，\n](?!(?=\d{3}(?!\d))(?:(?<=\b\d,)|(?<=\b\d\d,)|(?<=\b\d{3},)))")


class Kind:
    """How a piece is punctuated. Run folders store these numbers."""

    TAG: Final = 0
    STOPPED: Final = 1  # in a list that a full stop closes
    SENTENCE: Final = 2  # a space follows it
    SENTENCE_AND_COMMA: Final = 3


class Piece(NamedTuple):
    text: str
    weight: float = 1.0
    kind: int = Kind.TAG
    is_main: bool = False

    @property
    def is_sentence(self) -> bool:
        return self.kind >= Kind.SENTENCE


class Caption(NamedTuple):
    main: str = ""
    tags: tuple[str, ...] = ()  # with the sentences, where they were written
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
    one_line: bool | None = None
    wildcards: bool | None = None
    kinds: tuple[int, ...] = ()  # of the main prompt and each tag; empty where all are plain
    more_mains: int = 0  # so many of the first tags are main prompts too, since a folder's stands before them
    use_keep_tags: bool | None = None  # keep_tags holds although the caption is weighted

    @classmethod
    def of(cls, body: Sequence[Piece], tail: str = "") -> "Caption":
        """The first piece is the main prompt, even if it is empty."""
        main, *rest = body or [Piece("")]
        rest = [piece for piece in rest if piece.text]
        check_tag_count(len(rest))
        kinds = tuple(piece.kind for piece in (main, *rest))
        tags = tuple(piece.text for piece in rest)
        weights = tuple(piece.weight for piece in rest)
        mains = [piece for piece in rest if piece.is_main]
        return cls(main.text, tags, weights, tail, kinds=kinds if any(kinds) else (), more_mains=len(mains))

    @property
    def body(self) -> list[Piece]:
        """The main prompt, even if it is empty, then the tags and sentences."""
        kinds = self.kinds or [Kind.TAG] * (len(self.tags) + 1)
        columns = zip((self.main, *self.tags), (1.0, *self.weights), kinds, strict=True)
        return [Piece(*column, is_main=place <= self.more_mains) for place, column in enumerate(columns)]

    @property
    def pieces(self) -> list[str]:
        return [piece for piece in (self.main, *self.tags, self.tail) if piece]

    def with_text(self, other: "Caption") -> "Caption":
        text = {name: getattr(other, name) for name in ("main", "tags", "weights", "tail", "kinds", "more_mains")}
        return self._replace(**text, lines=())

    def to_json(self) -> dict[str, Any]:
        """Without what is as by default."""
        fields = self._asdict()
        if self.weights == even(len(self.tags)):
            fields["weights"] = ()
        stored = {name: value for name, value in fields.items() if value != self._field_defaults[name]}
        if self.lines:
            return stored | {"lines": [line.to_json() for line in self.lines]}
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Caption":
        tags = tuple(map(sys.intern, stored.get("tags", ())))
        weights = tuple(stored.get("weights") or even(len(tags)))
        lines = tuple(map(cls.from_json, stored.get("lines", ())))
        return cls(**stored)._replace(tags=tags, weights=weights, lines=lines, kinds=tuple(stored.get("kinds", ())))


@lru_cache(maxsize=256)
def even(count: int) -> tuple[float, ...]:
    return (1.0,) * count


@lru_cache(maxsize=1 << 16)  # a large dataset repeats a few thousand tags millions of times, and so shares them
def clean(piece: str) -> str:
    """A piece as the model gets it: single spaces, and brackets unescaped as the hosts unescape them."""
    return " ".join(_visible(piece).replace("\\(", "(").replace("\\)", ")").split())


def _visible(text: str) -> str:
    if not text.isprintable():
        if re.search("[\0\ud800-\udfff]", text):
            raise TagloomError("garbled text in a caption", "Type it again. If it is a file's name, rename the file.")
        text = re.sub(r"\x1b\[[\d;]*m|[\x01-\x08\x0e-\x1b\x7f-\x9f]", "", text)  # a tagger's terminal colours
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text.translate(_PLAIN))


def comma_pattern(separator: str | None) -> re.Pattern[str]:
    return re.compile(f"{re.escape(separator)}|\n") if separator else _COMMAS


def split_tags(text: str, separator: str | None = None) -> list[str]:
    return [piece for piece in map(clean, comma_pattern(separator).split(text)) if piece]


def parse_caption(text: str, separator: str | None = None, keep_sentences: bool = True) -> Caption:
    """Read `main prompt, tag, tag` or `head ||| tag, tag ||| tail`."""
    text = blank_markers(text)
    if BARS in text and separator != BARS:
        head, middle, *rest = text.split(BARS)
        if keep_sentences:
            body = _with_sentences(middle, separator)
        else:
            body = [Piece(tag) for tag in split_tags(middle, separator)]
        caption = Caption.of([Piece(_whole(head, separator)), *body], _whole("\n".join(rest), separator))
    else:
        caption = _without_bars(text, separator, keep_sentences)
    if "\n" not in text.strip():
        return caption
    lines = [line for line in text.split("\n") if line.strip(",， \t")]
    check_tag_count(len(lines) - 1)
    parsed = tuple(parse_caption(line, separator, keep_sentences) for line in lines)
    return _without_repeats(caption, parsed)._replace(lines=parsed)


def _without_repeats(joined: Caption, lines: Sequence[Caption]) -> Caption:
    """A trigger or a tag that several lines share appears only as often as in one of them."""
    if len(set(joined.pieces)) == len(joined.pieces):
        return joined
    allowed: Counter[str] = Counter()
    for line in lines:
        allowed |= Counter(line.pieces)
    body = []
    open_braces = 0
    for piece in joined.body:
        is_plain_tag = not (piece.is_sentence or open_braces or "{" in piece.text)
        open_braces = max(0, open_braces + piece.text.count("{") - piece.text.count("}"))
        if is_plain_tag and piece.text in allowed:
            allowed[piece.text] -= 1
            if allowed[piece.text] < 0:
                continue
        body.append(piece)
    return Caption.of(body, joined.tail)


def _without_bars(text: str, separator: str | None, keep_sentences: bool) -> Caption:
    pieces = split_tags(text, separator) or [""]
    if keep_sentences and (SENTENCE_END.search(text) or any(map(has_grammar, pieces))):
        return Caption.of(_with_sentences(text, separator))
    main, *tags = pieces
    check_tag_count(len(tags))
    return Caption(main, tuple(tags), even(len(tags)))


def _whole(text: str, separator: str | None) -> str:
    """Text that stays in one piece, with its commas as they are."""
    lines = split_tags(text, separator or "\n")
    return JOINER.join(filter(None, (line.strip(",， ") for line in lines)))


def _with_sentences(text: str, separator: str | None) -> list[Piece]:
    text = _visible(text)
    pieces: list[Piece] = []
    done = 0
    for start, end in find_sentences(text, comma_pattern(separator)):
        pieces += _tag_list(text[done:start], separator)
        sentence = clean(text[start:end])
        runs_on = text.startswith(",", end) or not is_closed(sentence)
        pieces.append(Piece(sentence, kind=Kind.SENTENCE_AND_COMMA if runs_on else Kind.SENTENCE))
        done = end + 1 if text.startswith(",", end) else end
    return pieces + _tag_list(text[done:], separator)


def _tag_list(text: str, separator: str | None) -> list[Piece]:
    tags = split_tags(text, separator)
    if not (tags and has_full_stop(tags[-1])):
        return list(map(Piece, tags))
    tags[-1] = tags[-1].removesuffix(".")
    return [Piece(tag, kind=Kind.STOPPED) for tag in tags]


def has_full_stop(tag: str) -> bool:
    """The dots of c.c. and ... belong to them."""
    return bool(re.fullmatch(r"([^.]|\.\d)+\.", tag.rpartition(" ")[2]))


def written(body: Sequence[Piece], separator: str | None = None) -> str:
    """Pieces as one line of a caption file."""
    comma = separator.strip() if separator else ","
    body = [piece for piece in body if piece.text]
    words = []
    for piece, following in zip(body, [*body[1:], None], strict=False):
        if piece.kind == Kind.STOPPED and not (following and following.kind == Kind.STOPPED):
            words.append(with_full_stop(piece.text))
        elif piece.kind == Kind.SENTENCE or not following:
            words.append(piece.text)
        else:
            words.append(piece.text + comma)
    return " ".join(words)


def as_line(caption: Caption, separator: str | None = None) -> str:
    """With bars where the main prompt or the tail needs them."""
    main, *rest = caption.body
    needs_bars = not main.is_sentence and split_tags(main.text, separator) != [main.text] and caption.pieces
    if not (caption.tail or needs_bars):
        return written(caption.body, separator)
    line = f"{main.text} {BARS} {written(rest, separator)}"
    return f"{line} {BARS} {caption.tail}" if caption.tail else line


def with_full_stop(text: str) -> str:
    return text.removesuffix(".") + "."


def check_tag_count(count: int) -> None:
    if count > MAX_TAGS:
        raise TagloomError(f"more than {MAX_TAGS:,} tags in one caption", "Remove some.")
