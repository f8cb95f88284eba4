"""The step that cuts captions to their length limit and to the token limit, and lays out their tokens."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..settings.captions import LimitSettings
from ..settings.tokenizers import CHUNK_TOKENS
from .balance import take_turns
from .caption import Kind
from .draft import Draft, Mask, Role, TagStatus
from .lexicon import JOINED, Ints
from .tokenizer import TOKENIZERS, word_cut

NO_TOKEN = -1
_FEWEST_TOKENS = 8  # that are worth keeping of a piece behind the first


@dataclass(frozen=True)
class Limit(LimitSettings):
    grows: ClassVar[bool] = True  # without max_tokens, to hold the longest caption

    def apply(self, draft: Draft) -> None:
        draft.statuses[draft.statuses == TagStatus.CLIPPED] = TagStatus.SEEN  # a second pass decides anew
        if self.balanced_order:
            take_turns(draft, self)
        draft.close_gaps()
        if (lengths := draft.option("max_caption_length", np.inf)).min() < np.inf:
            too_long = (_characters_so_far(draft) > lengths) & (draft.roles != Role.MAIN) & draft.present
            draft.statuses[too_long] = TagStatus.CUT
            draft.over_length |= too_long.any(axis=1)
        within_length = draft.statuses.copy()
        if self.truncate == "hard":
            self._cut_hard(draft)
        else:
            self._cut_between_tags(draft)
        draft.over_length &= (draft.statuses == within_length).all(axis=1)

    def counts(self, draft: Draft) -> Ints:
        lengths = draft.placed_lengths() * draft.present
        return np.minimum(lengths.sum(axis=1), self.room)

    def tokens(self, draft: Draft) -> NDArray[np.int32]:
        """Ids of shape [draw, chunk, token], without markers. NO_TOKEN fills each chunk."""
        lexicon = draft.lexicon
        present = draft.present
        entries = draft.entries()
        lengths = lexicon.lengths.take(entries) * present
        starts = self._starts(lengths, lengths)
        counts = np.clip(self.room - starts, 0, lengths).ravel()
        rows = len(present)
        width = math.ceil(self.room / self.chunk) * self.chunk
        firsts = np.cumsum(counts) - counts
        run = np.arange(counts.sum())
        targets = np.repeat((starts + np.arange(0, rows * width, width)[:, None]).ravel() - firsts, counts) + run
        sources = np.repeat(lexicon.starts.take(entries).ravel() - firsts, counts) + run
        ids = np.full(rows * width, NO_TOKEN, np.int32)
        ids[targets] = lexicon.tokens.take(sources)
        return ids.reshape(rows, -1, self.chunk)

    def room_needed(self, draft: Draft) -> int:
        """The fewest whole chunks, in tokens, that hold every caption in any order of its shuffled tags."""
        draft.close_gaps()
        present = draft.present
        bare, joined = draft.lengths()
        moving = (draft.roles == Role.SHUFFLED) & present
        lengths = draft.placed_lengths() * present
        # Any shuffled tag may come to stand last, and some lose no token with their comma.
        ending = moving & (np.cumsum(present, axis=1) == present.sum(axis=1, keepdims=True))
        least_saved = np.where(moving, joined - bare, 1).min(axis=1, keepdims=True)
        lengths = np.where(ending, joined - least_saved, lengths)
        ends = lengths.sum(axis=1)
        if self.truncate != "hard":
            room = _in_whole_chunks(ends.max())
            in_doubt = ends + (room // CHUNK_TOKENS - 1) * joined.max(axis=1) > room
            if in_doubt.any() and room < self.most:
                ends = _latest_ends(lengths[in_doubt], (joined * moving)[in_doubt])
                return min(max(_in_whole_chunks(ends.max()), room), self.most)
        return min(_in_whole_chunks(ends.max()), self.most)

    def _cut_between_tags(self, draft: Draft) -> None:
        bare, joined = draft.lengths()
        over = np.logical_or.accumulate(self._starts(joined, bare) + bare > self.room, axis=1) & draft.present
        first_over = over.copy()
        first_over[:, 1:] &= ~over[:, :-1]
        long = first_over & self._may_lose_words(draft, bare)
        if long.any():
            left = self.room - self._starts(joined, np.zeros_like(bare))
            long[:, 1:] &= left[:, 1:] >= _FEWEST_TOKENS
            pairs = zip(draft.lexicon.texts[draft.pieces[long]], left[long].tolist(), strict=True)
            draft.pieces[long] = draft.lexicon.numbers(word_cut(text, room, self.counter) for text, room in pairs)
            draft.kinds[long & (draft.kinds == Kind.STOPPED)] = Kind.TAG  # no room is left for a full stop
            draft.shortened |= long.any(axis=1)
        draft.statuses[over & ~long] = TagStatus.CUT

    def _may_lose_words(self, draft: Draft, lengths: Ints) -> Mask:
        """Main prompts, and a first sentence that leads or is too long by itself."""
        mains = draft.roles == Role.MAIN
        if not draft.kinds.any():
            return mains
        first_sentence = draft.sentences & (np.cumsum(draft.sentences, axis=1) == 1)
        behind_tags = np.logical_or.accumulate(draft.tags, axis=1)
        return mains | (first_sentence & (~behind_tags | (lengths > self.room)))

    def _cut_hard(self, draft: Draft) -> None:
        lexicon = draft.lexicon
        entries = draft.entries()
        lengths = lexicon.lengths.take(entries)
        # A tag that loses only the comma after it is whole.
        last_tokens = lexicon.tokens.take(lexicon.starts.take(entries) + lengths - 1)
        comma = TOKENIZERS[self.counter]().encode("cat,").ids[-1]
        spare = (entries % 2 == JOINED) & (last_tokens == comma)
        over = np.cumsum(lengths, axis=1) - spare > self.room
        draft.statuses[over & draft.present] = TagStatus.CLIPPED
        draft.shortened |= (draft.statuses[:, 0] == TagStatus.CLIPPED) & (draft.roles[:, 0] == Role.MAIN)

    def _starts(self, earlier: Ints, own: Ints) -> Ints:
        """Where each piece starts if it is `own` tokens long and those before it are `earlier` long."""
        if self.room <= self.chunk or self.truncate == "hard":
            return np.cumsum(earlier, axis=1) - earlier
        ends = np.zeros_like(earlier)
        for column in range(earlier.shape[1] - 1):
            ends[:, column + 1] = _unbroken(ends[:, column], earlier[:, column]) + earlier[:, column]
        return _unbroken(ends, own)


@dataclass(frozen=True)
class TokenTruncate(Limit):
    """A cut that was asked for. Without max_tokens it is at what the model reads at once."""

    grows: ClassVar[bool] = False


def _characters_so_far(draft: Draft) -> Ints:
    """The caption's length if it ended with each piece."""
    last, followed = draft.forms()
    characters = draft.lexicon.characters
    joiner_lengths = np.where(followed % 2 == JOINED, len(", "), len(" "))
    steps = characters.take(followed // 2) + joiner_lengths
    return np.cumsum(steps, axis=1) - steps + characters.take(last // 2)


def _in_whole_chunks(tokens: np.int64) -> int:
    return max(math.ceil(tokens / CHUNK_TOKENS), 1) * CHUNK_TOKENS


def _latest_ends(lengths: Ints, moving: Ints) -> Ints:
    """Where each caption ends at worst. `moving` holds the lengths of its shuffled tags, and 0 for other pieces."""
    waste = np.minimum(moving.max(axis=1), CHUNK_TOKENS) - 1  # of a chunk that the longest tag just fails to fit
    ends = np.zeros(len(lengths), np.int64)
    for length, moves in zip(lengths.T, moving.T > 0, strict=True):
        worst = ends + length
        for boundary in range(CHUNK_TOKENS, 4 * CHUNK_TOKENS, CHUNK_TOKENS):
            worst = np.where((ends <= boundary) & (boundary < worst), worst + waste, worst)
        ends = np.where(moves, worst, _unbroken(ends, length) + length)
    return ends


def _unbroken(positions: Ints, lengths: Ints) -> Ints:
    """Move a piece on to the next chunk where that keeps it whole."""
    room = CHUNK_TOKENS - positions % CHUNK_TOKENS
    return positions + room * ((lengths > room) & (lengths <= CHUNK_TOKENS))
