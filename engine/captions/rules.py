"""The step that removes, renames and re-weights tags, and puts a trigger first."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import TagloomError
from ..randomness import derive
from ..settings import Setting
from ..settings.captions import RuleSettings
from .caption import JOINER, Caption, clean, split_tags
from .draft import CaptionTable, Draft, Fate, Occasions, Role

if TYPE_CHECKING:
    from .recipe import Recipe

_WEIGHT = Setting("A weight in tag_weights", float, 1.0, "")
_WRITTEN = (Role.MAIN, Role.TAG, Role.TAIL)


def _matchable(text: str) -> str:
    """Rules ignore letter case, and take an underscore for a space."""
    return text.lower().replace("_", " ")


def _is_emoticon(word: str) -> bool:
    """At most one letter or digit on each side of the mouth: ^_^, o_o, >_<, (o)_(o)."""
    return word.count("_") == 1 and len(word) < 10 and not re.search(r"[^\W_]{2}|[\u3040-\u9fff]", word)


class _Table:
    """Values by tag name or pattern. A name wins over a pattern, and an earlier pattern over a later one."""

    def __init__(self, entries: list[tuple[str, Any]]) -> None:
        self.names = {_matchable(name): value for name, value in entries}
        # Only * is special, since tags hold ? and [ too. The emoticon *_* is no pattern.
        self._patterns = [
            (re.sub(r"[?\[]", r"[\g<0>]", _matchable(name)), value)
            for name, value in entries
            if "*" in name and name != "*_*"
        ]

    def get(self, text: str, patterns: bool) -> Any:
        name = _matchable(text)
        if name in self.names or not patterns:
            return self.names.get(name)
        return next((value for pattern, value in self._patterns if fnmatchcase(name, pattern)), None)


def _pairs(setting: str, text: str | None, link: str, example: str) -> list[tuple[str, str]]:
    pairs = []
    for entry in split_tags(text or ""):
        if not (parts := re.fullmatch(rf"(.*\S) *(?:{link}) *(\S.*)", entry)):
            raise TagloomError(f"{setting} cannot hold '{entry[:40]}'", f"Write each entry like: {example}")
        pairs.append((parts[1], parts[2]))
    return pairs


@dataclass(frozen=True)
class TagRules(RuleSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._names, self._weights  # noqa: B018 - refuses a bad rule now rather than at the first draw

    @cached_property
    def _names(self) -> _Table:
        removed = [(name, "") for name in split_tags(self.remove_tags or "")]
        return _Table(removed + _pairs("rename_tags", self.rename_tags, "->|→", "old tag -> new tag"))

    @cached_property
    def _weights(self) -> _Table:
        pairs = _pairs("tag_weights", self.tag_weights, "[:=]", "smile: 1.5")
        return _Table([(name, _WEIGHT.parse(weight)) for name, weight in pairs])

    @cached_property
    def _trigger(self) -> str:
        return JOINER.join(split_tags(self.trigger or ""))

    @cached_property
    def _known(self) -> dict[tuple[str, bool], tuple[str, float]]:
        return {}

    def rewritten(self, captions: Sequence[Caption]) -> Iterator[Caption]:
        """The captions as these rules leave them."""
        for start in range(0, len(captions), 256):
            block = captions[start : start + 256]
            rows = np.arange(len(block))
            draft = CaptionTable(block).draft(rows, Occasions(derive(rows), derive(rows), rows))
            self.apply(draft)
            for caption, pieces, roles, weights, real in zip(
                block, draft.pieces, draft.roles, draft.weights, draft.real, strict=True
            ):
                main, tags, tail = (draft.lexicon.texts[pieces[real & (roles == role)]] for role in _WRITTEN)
                yield caption._replace(
                    main="".join(main),
                    tags=tuple(tags),
                    weights=tuple(weights[real & (roles == Role.TAG)].tolist()),
                    tail="".join(tail),
                    lines=tuple(self.rewritten([caption.with_text(line) for line in caption.lines])),
                )

    def apply(self, draft: Draft, recipe: "Recipe | None" = None) -> None:
        if self == _NO_RULES:
            return
        real = draft.real
        kinds, cells = np.unique((2 * draft.pieces + draft.tags)[real], return_inverse=True)
        pairs = zip(draft.lexicon.texts[kinds // 2], (kinds % 2 > 0).tolist(), strict=True)
        rewritten = [self._rewrite(*pair) for pair in pairs]
        weights = np.array([weight for _, weight in rewritten])[cells]
        draft.pieces[real] = draft.lexicon.numbers(text for text, _ in rewritten)[cells]
        draft.weights[real] = np.where(np.isnan(weights), draft.weights[real], weights)
        draft.fates[draft.pieces == 0] = Fate.ABSENT
        if self.rename_tags or self.underscores_to_spaces:
            _merge_twins(draft)
        if self._trigger:
            self._put_trigger_first(draft)

    def _rewrite(self, text: str, is_tag: bool) -> tuple[str, float]:
        """Patterns spare the main prompt and the tail, which may be prose."""
        if (text, is_tag) not in self._known:
            renamed = self._names.get(text, is_tag)
            new = text if renamed is None else renamed
            if self.underscores_to_spaces:
                new = " ".join(word if self._is_spared(word) else word.replace("_", " ") for word in new.split())
            weights = [self._weights.get(name, is_tag) for name in (new, text)]
            self._known[text, is_tag] = clean(new), next((w for w in weights if w is not None), math.nan)
        return self._known[text, is_tag]

    def _is_spared(self, word: str) -> bool:
        return _is_emoticon(word) or word.rstrip(",.") in self._trigger.replace(",", "").split()

    def _put_trigger_first(self, draft: Draft) -> None:
        lexicon, words = draft.lexicon, self._trigger.split(JOINER)
        wanted = draft.option("regularises") == 0
        draft.fates[wanted & draft.tags & np.isin(draft.pieces, lexicon.numbers(words))] = Fate.ABSENT
        mains = wanted & (draft.roles == Role.MAIN)
        leading = re.compile(re.escape(self._trigger) + r"(?![\w-])", re.IGNORECASE)
        draft.pieces[mains] = lexicon.numbers(
            self._trigger if main in ("", *words) else main if leading.match(main) else self._trigger + JOINER + main
            for main in lexicon.texts[draft.pieces[mains]]
        )
        draft.fates[mains & (draft.fates == Fate.ABSENT)] = Fate.SEEN
        draft.sort(draft.roles != Role.MAIN)


def _merge_twins(draft: Draft) -> None:
    """Tags that now have one name appear once, where the first stood."""
    cells = np.flatnonzero(draft.real)
    owners = cells // draft.pieces.shape[1] * len(draft.lexicon.texts) + draft.pieces.take(cells)
    draft.fates.put(np.delete(cells, np.unique(owners, return_index=True)[1]), Fate.ABSENT)


_NO_RULES = TagRules()
