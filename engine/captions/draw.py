"""One caption as the model gets it, for one image, epoch and repeat."""

from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring as quoted
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..phrases import quantity
from .caption import JOINER
from .draft import Draft, Mask, TagStatus
from .lexicon import JOINED
from .limit import Limit
from .tokenizer import TOKENIZERS, hard_cut


class Draw(NamedTuple):
    image: str
    epoch: int
    repeat: int
    caption: str
    tokens: int
    dropped: list[str]  # the tags and sentences that a limit cut
    dropped_out: list[str]  # the pieces that chance left out
    shortened: bool  # the main prompt or the first sentence lost words
    sentences: list[str]

    def to_json(self) -> str:
        # json.dumps takes four times as long, and this runs once for each draw.
        return (
            f'{{"image": {quoted(self.image)}, "epoch": {self.epoch}, "repeat": {self.repeat}, '
            f'"caption": {quoted(self.caption)}, "tokens": {self.tokens}, '
            f'"dropped": [{", ".join(map(quoted, self.dropped))}]}}'
        )


def read_draws(draft: Draft, limit: Limit, origins: Iterable[tuple[str, int, int]]) -> Iterator[Draw]:
    """The draws of a finished draft. `origins` holds each row's image, epoch and repeat."""

    def by_row(texts: NDArray[np.object_], cells: Mask) -> list[list[str]]:
        flat = texts.tolist()
        ends = np.cumsum(cells.sum(axis=1)).tolist()
        return [flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def pieces(cells: Mask) -> list[list[str]]:
        return by_row(draft.lexicon.texts[draft.pieces[cells]], cells)

    if draft.kinds.any():
        entries = draft.entries()[draft.present]
        words = draft.lexicon.texts[entries // 2]
        words[entries % 2 == JOINED] += ","
        captions = map(" ".join, by_row(words, draft.present))
    else:
        captions = map(JOINER.join, pieces(draft.present))
    cut = draft.cut & (draft.places > 0)
    columns = (captions, limit.counts(draft).tolist(), pieces(cut), pieces(draft.statuses == TagStatus.DROPPED_OUT))
    rows = zip(origins, *columns, draft.shortened.tolist(), pieces(draft.sentences & draft.present), strict=True)
    for (image, epoch, repeat), caption, count, dropped, dropped_out, shortened, sentences in rows:
        if count == limit.room and limit.truncate == "hard":
            caption = hard_cut(caption, count, limit.counter)
            if limit.counter != "clip":  # its models are given the text, which may end a token short
                count = len(TOKENIZERS[limit.counter]().encode(caption))
        yield Draw(image, epoch, repeat, caption, count, dropped, dropped_out, shortened, sentences)


def describe(draws: Iterable[Draw]) -> Iterator[str]:
    """Lines for people to read."""
    epoch = None
    for draw in draws:
        if draw.epoch != epoch:
            yield ("" if epoch is None else "\n") + f"Epoch {draw.epoch}"
            epoch = draw.epoch
        yield f"  {draw.image}" + (f" (repeat {draw.repeat})" if draw.repeat else "")
        yield f"    {draw.caption or '(empty caption)'}  [{quantity(draw.tokens, 'token')}]"
        if draw.sentences:
            yield f"    kept whole as sentences: {' | '.join(map(_abridged, draw.sentences))}"
        if cut := (["the end of the main prompt"] if draw.shortened else []) + draw.dropped:
            yield f"    cut: {JOINER.join(cut)}"
        if draw.dropped_out:
            yield f"    left out by chance: {JOINER.join(draw.dropped_out)}"


def _abridged(sentence: str) -> str:
    words = sentence.split()
    if len(words) <= 6:
        return sentence
    return " ".join([*words[:3], "…", *words[-2:]])
