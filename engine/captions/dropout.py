"""The steps that leave out tags, or the whole caption, by chance."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..randomness import uniform
from ..settings.captions import CaptionDropoutSettings, TagDropoutSettings
from .draft import Draft, Fate, Role

if TYPE_CHECKING:
    from .recipe import Recipe


@dataclass(frozen=True)
class TagDropout(TagDropoutSettings):
    def apply(self, draft: Draft, recipe: "Recipe") -> None:
        chances = draft.option("tag_dropout", self.tag_dropout)
        if chances.any():
            recipe.shuffle.mark_kept(draft)
            unlucky = uniform(draft.occasions.keys[:, None], "tag dropout", draft.places) < chances
            draft.fates[unlucky & draft.tags & draft.present & (draft.roles != Role.KEPT)] = Fate.DROPPED_OUT


@dataclass(frozen=True)
class CaptionDropout(CaptionDropoutSettings):
    def apply(self, draft: Draft, recipe: "Recipe") -> None:
        chances = draft.option("cond_dropout", self.caption_dropout)
        if chances.any():
            unlucky = uniform(draft.occasions.keys[:, None], "caption dropout") < chances
            draft.fates[unlucky & draft.real] = Fate.DROPPED_OUT
            draft.shortened &= ~unlucky[:, 0]
