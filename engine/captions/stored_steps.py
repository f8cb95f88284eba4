"""Steps as runs of formats 1 and 2 knew them. Such a run goes on with the very captions that it began with."""

import re
from dataclasses import dataclass

import numpy as np

from .caption import clean
from .draft import Draft, Mask
from .rules import TagRules
from .variants import Pick, Variants

_INNERMOST = re.compile(r"\{([^{}|]*\|[^{}]*)\}")
_DEEPEST = 8


@dataclass(frozen=True)
class FirstVariants(Variants):
    @staticmethod
    def _split(text: str) -> list[str]:
        return [part.strip() for part in text.split(",")]

    @staticmethod
    def _fill(text: str, pick: Pick) -> str:
        for _ in range(_DEEPEST):
            text = _INNERMOST.sub(lambda wildcard: pick(wildcard[1].split("|")), text)
        return text


@dataclass(frozen=True)
class FirstTagRules(TagRules):
    @staticmethod
    def _split(text: str | None) -> list[str]:
        return list(filter(None, map(clean, re.split("[,，\n]", text or ""))))

    @staticmethod
    def _is_underscored(word: str) -> bool:
        return False

    def _fill_trigger_places(self, draft: Draft) -> Mask:
        return np.zeros((len(draft.pieces), 1), bool)


FIRST_REVISIONS = {"caption_variants": FirstVariants, "tag_rules": FirstTagRules}
