"""One caption as the model gets it, for one image, epoch and repeat."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from .caption import JOINER
from .draft import Draft, Fate, Role
from .limit import NO_TOKEN, Limit
from .tokenizer import hard_cut

Piece = tuple[str, int, int]  # text, Role, Fate


@dataclass(frozen=True)
class Draw:
    image: str
    epoch: int
    repeat: int
    caption: str
    tokens: int
    pieces: list[Piece]
    shortened: bool

    @property
    def dropped(self) -> list[str]:
        return [text for text, role, fate in self.pieces if fate in _LOST and role != _MAIN]

    def to_json(self) -> str:
        record = {name: getattr(self, name) for name in ("image", "epoch", "repeat", "caption", "tokens", "dropped")}
        return json.dumps(record, ensure_ascii=False)

    def describe(self) -> str:
        lines = [f"{self.caption or '(empty caption)'}  [{self.tokens} token{'s' * (self.tokens != 1)}]"]
        if cut := ["the end of the main prompt"] * self.shortened + self.dropped:
            lines.append(f"    cut: {JOINER.join(cut)}")
        return "\n".join(lines)


# Plain ints: comparing with an enum member is several times slower, and this runs once for each tag.
_MAIN, _CLIPPED, _ABSENT = int(Role.MAIN), int(Fate.CLIPPED), int(Fate.ABSENT)
_LOST = (_CLIPPED, int(Fate.CUT))


def read_draws(draft: Draft, limit: Limit, origins: list[tuple[str, int, int]]) -> Iterator[Draw]:
    """The draws of a finished draft. `origins` holds each row's image, epoch and repeat."""
    texts = draft.lexicon.texts
    counts = (limit.tokens(draft) != NO_TOKEN).sum(axis=(1, 2))
    columns = (counts, draft.shortened, draft.pieces, draft.roles, draft.fates)
    for (image, epoch, repeat), count, shortened, *row in zip(
        origins, *(column.tolist() for column in columns), strict=True
    ):
        pieces = [(texts[piece], role, fate) for piece, role, fate in zip(*row, strict=True) if fate != _ABSENT]
        caption = JOINER.join([text for text, _, fate in pieces if fate <= _CLIPPED])
        if limit.truncate == "hard" and count == limit.max_tokens:
            caption = hard_cut(caption, count)
        yield Draw(image, epoch, repeat, caption, count, pieces, shortened)
