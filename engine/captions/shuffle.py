"""The step that orders the tags."""

from dataclasses import dataclass

import numpy as np

from ..randomness import uniform
from ..settings.captions import ShuffleSettings
from .caption import Caption
from .draft import Draft, Mask, Role

# Ranks of shuffled tags lie within ±800 of 0 for any weight that a float can hold.
_WEIGHTLESS = 2e3
_IN_PLACE = 1e6


@dataclass(frozen=True)
class Shuffle(ShuffleSettings):
    def merged(self, other: "Shuffle") -> "Shuffle":
        """One step that does the work of both, whichever was wired first."""
        return Shuffle(
            self.shuffle_tags or other.shuffle_tags,
            max(self.keep_tags, other.keep_tags),
            self.weighted_shuffle or other.weighted_shuffle,
        )

    def heeds_weights(self, caption: Caption) -> bool:
        if caption.weighted:
            return self.weighted_shuffle and caption.shuffle_tags is not False
        if caption.shuffle_tags is None:
            return self.shuffle_tags
        return caption.shuffle_tags

    def mark_kept(self, draft: Draft) -> None:
        is_free = self._by_weight(draft) & (draft.option("use_keep_tags") == 0)
        held = np.where(is_free, 0, draft.option("keep_tags", self.keep_tags))
        if held.any():
            tags = draft.tags
            draft.roles[tags & (np.cumsum(tags, axis=1) <= held)] = Role.KEPT

    def mark_shuffled(self, draft: Draft) -> Mask:
        self.mark_kept(draft)
        asked = draft.option("shuffle_tags", self._by_weight(draft) | self.shuffle_tags) > 0
        moving = asked & (draft.roles == Role.TAG) & draft.tags
        draft.roles[moving] = Role.SHUFFLED
        return moving

    def apply(self, draft: Draft) -> None:
        moving = self.mark_shuffled(draft)
        if not moving.any():
            return
        if self.weighted_shuffle:
            weights = draft.weights
        else:
            weights = np.where(draft.option("weighted"), 1, draft.weights)
        # Sorting by Gumbel noise less log weight draws without replacement in proportion to weight
        # (Efraimidis and Spirakis, 2006).
        ranks = np.log(-np.log(uniform(draft.keys.draw[:, None], "shuffle", draft.places)))
        with np.errstate(divide="ignore"):
            ranks -= np.maximum(np.log(weights), -_WEIGHTLESS)
        ranks = np.where(moving, ranks, np.where(draft.roles == Role.TAIL, _IN_PLACE, -_IN_PLACE))
        if draft.kinds.any():  # no tag passes a sentence
            ranks += 3 * _IN_PLACE * np.cumsum(draft.sentences, axis=1)
        draft.sort(ranks)

    def _by_weight(self, draft: Draft) -> Mask:
        return (draft.option("weighted") > 0) & self.weighted_shuffle
