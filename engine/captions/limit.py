"""The step that cuts captions to their length limit and to the token limit, and lays out their tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..settings.captions import CHUNK_TOKENS, LimitSettings
from .balance import take_turns
from .caption import JOINER
from .draft import Draft, Fate, Role
from .lexicon import JOINED, Ints
from .tokenizer import TOKENIZERS, word_cut

if TYPE_CHECKING:
    from .recipe import Recipe

NO_TOKEN = -1


@dataclass(frozen=True)
class Limit(LimitSettings):
    def apply(self, draft: Draft, recipe: "Recipe") -> None:
        draft.fates[draft.fates == Fate.CLIPPED] = Fate.SEEN  # a second pass decides anew
        if self.balanced_order:
            take_turns(draft, self)
        draft.close_gaps()
        if (lengths := draft.option("max_caption_length", np.inf)).min() < np.inf:
            characters = np.cumsum(draft.lexicon.characters.take(draft.pieces) + len(JOINER), axis=1) - len(JOINER)
            too_long = (characters > lengths) & (draft.roles != Role.MAIN) & draft.present
            draft.fates[too_long] = Fate.CUT
            draft.over_length |= too_long.any(axis=1)
        within_length = draft.fates.copy()
        if self.truncate == "hard":
            self._cut_hard(draft)
        else:
            self._cut_between_tags(draft)
        draft.over_length &= (draft.fates == within_length).all(axis=1)

    def counts(self, draft: Draft) -> Ints:
        lengths = draft.lexicon.lengths.take(self._entries(draft)) * draft.present
        return np.minimum(lengths.sum(axis=1), self.room)

    def tokens(self, draft: Draft) -> NDArray[np.int32]:
        """Ids of shape [draw, chunk, token], without markers. NO_TOKEN fills each chunk."""
        lexicon, present = draft.lexicon, draft.present
        entries = self._entries(draft)
        lengths = lexicon.lengths.take(entries) * present
        starts = self._starts(lengths, lengths)
        counts = np.clip(self.room - starts, 0, lengths).ravel()
        rows, width = len(present), -(-self.room // self.chunk) * self.chunk
        firsts = np.cumsum(counts) - counts
        run = np.arange(counts.sum())
        targets = np.repeat((starts + np.arange(0, rows * width, width)[:, None]).ravel() - firsts, counts) + run
        sources = np.repeat(lexicon.starts.take(entries).ravel() - firsts, counts) + run
        ids = np.full(rows * width, NO_TOKEN, np.int32)
        ids[targets] = lexicon.tokens.take(sources)
        return ids.reshape(rows, -1, self.chunk)

    def _cut_between_tags(self, draft: Draft) -> None:
        lexicon = draft.lexicon
        bare, joined = draft.lengths()
        over = np.logical_or.accumulate(self._starts(joined, bare) + bare > self.room, axis=1) & draft.present
        long = over[:, 0] & (draft.roles[:, 0] == Role.MAIN)
        if long.any():
            mains = (lexicon.texts[piece] for piece in draft.pieces[long, 0])
            draft.pieces[long, 0] = lexicon.numbers(word_cut(main, self.room, self.counter) for main in mains)
            draft.shortened |= long
            over[long, 0] = False
        draft.fates[over] = Fate.CUT

    def _cut_hard(self, draft: Draft) -> None:
        lexicon, entries = draft.lexicon, self._entries(draft)
        lengths = lexicon.lengths.take(entries)
        # A tag that loses only the comma after it is whole.
        last_tokens = lexicon.tokens.take(lexicon.starts.take(entries) + lengths - 1)
        comma = TOKENIZERS[self.counter]().encode("cat,").ids[-1]
        spare = (entries % 2 == JOINED) & (last_tokens == comma)
        over = np.cumsum(lengths, axis=1) - spare > self.room
        draft.fates[over & draft.present] = Fate.CLIPPED
        draft.shortened |= (draft.fates[:, 0] == Fate.CLIPPED) & (draft.roles[:, 0] == Role.MAIN)

    @staticmethod
    def _entries(draft: Draft) -> Ints:
        """Indexes into the lexicon's tables: joined where another piece follows, bare at the end."""
        entries = 2 * draft.pieces
        entries[:, :-1] += draft.present[:, 1:]
        return entries

    def _starts(self, earlier: Ints, own: Ints) -> Ints:
        """Where each piece starts if it is `own` tokens long and those before it are `earlier` long."""
        if self.room <= self.chunk or self.truncate == "hard":
            return np.cumsum(earlier, axis=1) - earlier
        ends = np.zeros_like(earlier)
        for column in range(earlier.shape[1] - 1):
            ends[:, column + 1] = _unbroken(ends[:, column], earlier[:, column]) + earlier[:, column]
        return _unbroken(ends, own)


def _unbroken(positions: Ints, lengths: Ints) -> Ints:
    """Move a piece on to the next chunk where that keeps it whole."""
    room = CHUNK_TOKENS - positions % CHUNK_TOKENS
    return positions + room * ((lengths > room) & (lengths <= CHUNK_TOKENS))
