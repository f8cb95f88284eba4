"""Steps as earlier versions knew them. Such a run goes on with the very captions that it began with."""

import re
from dataclasses import dataclass

import numpy as np

from .caption import JOINER, clean
from .draft import Draft, Mask, Role, TagStatus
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
class SecondTagRules(TagRules):
    """A star in a new name is a star, and only a main prompt that starts with the trigger holds it."""

    @staticmethod
    def _check_renames(pairs: list[tuple[str, str]]) -> None:
        pass

    def _new_name(self, text: str, is_tag: bool) -> str | None:
        return self._names.get(text, is_tag)

    def _put_trigger_first(self, draft: Draft, wanted: Mask) -> None:
        lexicon = draft.lexicon
        words = self._trigger.split(JOINER)
        later = (draft.places > 0) & (draft.roles < Role.TAIL)
        draft.statuses[wanted & later & np.isin(draft.pieces, lexicon.numbers(words))] = TagStatus.ABSENT
        mains = wanted & (draft.places == 0)
        leading = re.compile(re.escape(self._trigger) + r"(?![\w-])", re.IGNORECASE)

        def with_trigger(main: str) -> str:
            if main in ("", *words):
                return self._trigger
            if leading.match(main):
                return main
            return self._trigger + JOINER + main

        draft.pieces[mains] = lexicon.numbers(map(with_trigger, lexicon.texts[draft.pieces[mains]]))
        draft.statuses[mains & (draft.statuses == TagStatus.ABSENT)] = TagStatus.SEEN
        draft.sort(draft.places > 0)


@dataclass(frozen=True)
class FirstTagRules(SecondTagRules):
    @staticmethod
    def _split(text: str | None) -> list[str]:
        return list(filter(None, map(clean, re.split("[,，\n]", text or ""))))

    @staticmethod
    def _is_underscored(word: str) -> bool:
        return False

    def _fill_trigger_places(self, draft: Draft) -> Mask:
        return np.zeros((len(draft.pieces), 1), bool)


REVISION = 3
# For each earlier revision, the steps that differ from today's.
EARLIER_STEPS: dict[int, dict[str, type]] = {
    1: {"caption_variants": FirstVariants, "tag_rules": FirstTagRules},
    2: {"tag_rules": SecondTagRules},
}
