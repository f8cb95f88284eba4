"""The step that orders the tags."""

from dataclasses import dataclass

import numpy as np

from ..randomness import uniform
from ..settings import ShuffleSettings
from .draft import Draft, Mask, Role

# Ranks of shuffled tags lie within ±800 of 0 for any weight that a float can hold.
_WEIGHTLESS, _IN_PLACE = 2e3, 1e6


@dataclass(frozen=True)
class Shuffle(ShuffleSettings):
    def merged(self, other: "Shuffle") -> "Shuffle":
        """One step that does the work of both, whichever was wired first."""
        return Shuffle(
            self.shuffle_tags or other.shuffle_tags,
            max(self.keep_tags, other.keep_tags),
            self.weighted_shuffle or other.weighted_shuffle,
        )

    def kept(self, draft: Draft) -> Mask:
        tags = draft.present & (draft.roles > Role.MAIN) & (draft.roles < Role.TAIL)
        held = np.where(draft.weighted & self.weighted_shuffle, 0, self.keep_tags)
        return tags & (np.cumsum(tags, axis=1) <= held[:, None])

    def apply(self, draft: Draft) -> None:
        if self.keep_tags:
            draft.roles[self.kept(draft)] = Role.KEPT
        asked = draft.always_shuffled | self.shuffle_tags | (draft.weighted & self.weighted_shuffle)
        moving = (asked & ~draft.never_shuffled)[:, None] & (draft.roles == Role.TAG) & draft.present
        if not moving.any():
            return
        draft.roles[moving] = Role.SHUFFLED
        weights = draft.weights if self.weighted_shuffle else np.where(draft.weighted[:, None], 1, draft.weights)
        # Sorting by Gumbel noise less log weight draws without replacement in proportion to weight
        # (Efraimidis and Spirakis, 2006).
        ranks = np.log(-np.log(uniform(draft.keys[:, None], "shuffle", draft.places)))
        with np.errstate(divide="ignore"):
            ranks -= np.maximum(np.log(weights), -_WEIGHTLESS)
        behind = (draft.roles == Role.TAIL) | ~draft.present
        draft.sort(np.where(moving, ranks, np.where(behind, _IN_PLACE, -_IN_PLACE)))
