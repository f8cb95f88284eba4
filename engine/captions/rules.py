"""The step that removes, renames and re-weights tags, and puts a trigger first."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import TagloomError
from ..settings import Setting
from ..settings.captions import RuleSettings
from ..settings.tokenizers import DEFAULT_TOKENIZER
from .caption import JOINER, Caption, Piece, clean, split_tags
from .draft import Draft, Mask, Role, TagStatus, draft_of
from .lexicon import Lexicon
from .sentences import TRIGGER_PLACE
from .trigger import whole_word

_WEIGHT = Setting("A weight in tag_weights", float, 1.0, "")
# Pony, Anima and their kin learnt these with their underscores.
_UNDERSCORED = re.compile(r"score_\d(_up)?|source_(anime|cartoon|furry|pony)|rating_(safe|questionable|explicit)")


def matchable(text: str) -> str:
    """Rules ignore letter case, and take an underscore for a space."""
    return text.lower().replace("_", " ")


def is_emoticon(word: str) -> bool:
    """At most one letter or digit on each side of the mouth: ^_^, o_o, >_<, (o)_(o)."""
    return word.count("_") == 1 and len(word) < 10 and not re.search(r"[^\W_]{2}|[\u3040-\u9fff]", word)


class TagTable:
    """Values by tag name or pattern. A name wins over a pattern, and an earlier pattern over a later one."""

    def __init__(self, entries: list[tuple[str, Any]]) -> None:
        self.names = {matchable(name): value for name, value in entries}
        self.entries = [name for name, _ in entries]
        # Only * is special, since tags hold ? and [ too. The emoticon *_* is no pattern.
        self._patterns = [
            (re.sub(r"[?\[]", r"[\g<0>]", matchable(name)), name, value) for name, value in entries if _stars(name)
        ]

    def get(self, text: str, patterns: bool) -> Any:
        name = matchable(text)
        if name in self.names or not patterns:
            return self.names.get(name)
        return next((value for pattern, _, value in self._patterns if fnmatchcase(name, pattern)), None)

    def renamed(self, text: str, patterns: bool) -> str | None:
        """Where the values are new names. Their stars carry what the pattern's stars matched, in order."""
        new = self.get(text, patterns)
        if not (new and _stars(new) and patterns):
            return new
        name = matchable(text)
        old = next((old for pattern, old, value in self._patterns if value == new and fnmatchcase(name, pattern)), None)
        if old is None:
            return new
        capturing = "(.*?)".join(re.escape(part).replace("\\ ", "[ _]") for part in old.replace("_", " ").split("*"))
        found = re.fullmatch(capturing, text, re.IGNORECASE)
        carried = iter(found.groups() if found else ())
        return re.sub(r"\*", lambda _: next(carried, ""), new).strip()


def _stars(name: str) -> int:
    return 0 if name == "*_*" else name.count("*")


def check_stars(old: str, new: str) -> None:
    if 0 < _stars(old) < _stars(new):
        cause = f"'{new[:40]}' has more stars than '{old[:40]}'"
        raise TagloomError(cause, "Each star of a new name stands for one of the old, as in: blu * -> blue *")


def rule_pairs(setting: str, entries: list[str], link: str, example: str) -> list[tuple[str, str]]:
    pairs = []
    for entry in entries:
        if not (parts := re.fullmatch(rf"(.*\S) *(?:{link}) *(\S.*)", entry)):
            raise TagloomError(f"{setting} cannot hold '{entry[:40]}'", f"Write each entry like: {example}")
        pairs.append((parts[1], parts[2]))
    return pairs


@dataclass(frozen=True)
class TagRules(RuleSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._names, self._weights  # noqa: B018 - refuses a bad rule now rather than at the first draw

    @staticmethod
    def _split(text: str | None) -> list[str]:
        return split_tags(text or "")

    @cached_property
    def _names(self) -> TagTable:
        removed = [(name, "") for name in self._split(self.remove_tags)]
        renamed = rule_pairs("rename_tags", self._split(self.rename_tags), "->|→", "old tag -> new tag")
        self._check_renames(renamed)
        return TagTable(removed + renamed)

    @staticmethod
    def _check_renames(pairs: list[tuple[str, str]]) -> None:
        for old, new in pairs:
            check_stars(old, new)

    def _new_name(self, text: str, is_tag: bool) -> str | None:
        return self._names.renamed(text, is_tag)

    @cached_property
    def _weights(self) -> TagTable:
        pairs = rule_pairs("tag_weights", self._split(self.tag_weights), "[:=]", "smile: 1.5")
        return TagTable([(name, _WEIGHT.parse(weight)) for name, weight in pairs])

    @cached_property
    def _trigger(self) -> str:
        return JOINER.join(self._split(self.trigger))

    @cached_property
    def _known(self) -> dict[tuple[str, bool], tuple[str, float]]:
        return {}

    def rewritten(self, captions: Sequence[Caption]) -> Iterator[Caption]:
        """The captions as these rules leave them."""
        for start in range(0, len(captions), 256):
            block = captions[start : start + 256]
            draft = draft_of(block, Lexicon(DEFAULT_TOKENIZER))
            self.apply(draft)
            for row, caption in enumerate(block):
                lines = self.rewritten([caption.with_text(line) for line in caption.lines])
                yield caption.with_text(_as_caption(draft, row))._replace(lines=tuple(lines))

    def apply(self, draft: Draft) -> None:
        if not any(astuple(self)):
            return
        real = draft.real
        kinds, cells = np.unique((2 * draft.pieces + draft.tags)[real], return_inverse=True)
        pairs = zip(draft.lexicon.texts[kinds // 2], (kinds % 2 > 0).tolist(), strict=True)
        rewritten = [self._rewrite(*pair) for pair in pairs]
        weights = np.array([weight for _, weight in rewritten])[cells]
        draft.pieces[real] = draft.lexicon.numbers(text for text, _ in rewritten)[cells]
        draft.weights[real] = np.where(np.isnan(weights), draft.weights[real], weights)
        draft.statuses[draft.pieces == 0] = TagStatus.ABSENT
        if self.rename_tags or self.underscores_to_spaces:
            _merge_twins(draft)
        if self._trigger:
            placed = self._fill_trigger_places(draft)
            self._put_trigger_first(draft, ~placed & (draft.option("regularises") == 0))

    def unmatched(self, pieces: Collection[tuple[str, bool]]) -> list[str]:
        """The rules that match none of these texts, each of which is a tag or not."""
        pieces = {*pieces, *((self._rewrite(*piece)[0], piece[1]) for piece in pieces)}
        names = {matchable(text) for text, _ in pieces}
        tags = [text for text, is_tag in pieces if is_tag]

        def matches(entry: str) -> bool:
            table = TagTable([(entry, True)])
            if matchable(entry) in names:
                return True
            return "*" in entry and any(table.get(tag, True) for tag in tags)

        return [entry for entry in self._names.entries + self._weights.entries if not matches(entry)]

    def renamed(self, text: str, is_tag: bool) -> str:
        return self._rewrite(text, is_tag)[0]

    def _rewrite(self, text: str, is_tag: bool) -> tuple[str, float]:
        """Patterns spare the main prompt and the tail, which may be prose."""
        if (text, is_tag) not in self._known:
            renamed = self._new_name(text, is_tag)
            new = text if renamed is None else renamed
            if self.underscores_to_spaces:
                new = " ".join(word if self._is_spared(word) else word.replace("_", " ") for word in new.split())
            weights = [self._weights.get(name, is_tag) for name in (new, text)]
            self._known[text, is_tag] = clean(new), next((w for w in weights if w is not None), math.nan)
        return self._known[text, is_tag]

    def _is_spared(self, word: str) -> bool:
        bare = word.rstrip(",.")
        return is_emoticon(word) or self._is_underscored(bare) or bare in self._trigger.replace(",", "").split()

    @staticmethod
    def _is_underscored(word: str) -> bool:
        return bool(_UNDERSCORED.fullmatch(word))

    def _fill_trigger_places(self, draft: Draft) -> Mask:
        """Returns, as a column, which captions have the trigger within their text now."""
        lexicon = draft.lexicon
        holding = [piece for piece in np.unique(draft.pieces).tolist() if TRIGGER_PLACE in lexicon.texts[piece]]
        cells = np.isin(draft.pieces, holding) & draft.real
        texts = lexicon.texts[draft.pieces[cells]]
        within_text = cells & (draft.pieces != lexicon.numbers([TRIGGER_PLACE]))
        regularises = draft.option("regularises")[np.nonzero(cells)[0], 0]
        draft.pieces[cells] = lexicon.numbers(
            clean(text.replace(TRIGGER_PLACE, "" if bare else self._trigger))
            for text, bare in zip(texts, regularises, strict=True)
        )
        draft.statuses[draft.pieces == 0] = TagStatus.ABSENT
        return within_text.any(axis=1, keepdims=True)

    def _put_trigger_first(self, draft: Draft, wanted: Mask) -> None:
        """Those of its parts that no main prompt or sentence holds. A tag that is such a part moves there."""
        lexicon = draft.lexicon
        words = self._trigger.split(JOINER)
        is_word = np.isin(draft.pieces, lexicon.numbers(words))
        later = (draft.places > 0) & (draft.roles < Role.TAIL)
        draft.statuses[wanted & later & is_word] = TagStatus.ABSENT
        mains = wanted & (draft.places == 0)
        fixed = ((draft.roles == Role.MAIN) | draft.sentences) & draft.real
        held = np.stack([_rows_holding(draft, fixed, word) for word in words], axis=1)
        texts = []
        for main, is_held in zip(lexicon.texts[draft.pieces[mains]], held[np.nonzero(mains)[0]].tolist(), strict=True):
            first = [word for word, is_there in zip(words, is_held, strict=True) if word == main or not is_there]
            if main and main not in words:
                first.append(main)
            texts.append(JOINER.join(first))
        draft.pieces[mains] = lexicon.numbers(texts)
        draft.statuses[mains & (draft.statuses == TagStatus.ABSENT) & (draft.pieces != 0)] = TagStatus.SEEN
        draft.sort(draft.places > 0)


def _rows_holding(draft: Draft, cells: Mask, word: str) -> Mask:
    pieces = np.unique(draft.pieces[cells]).tolist()
    holding = [piece for piece in pieces if whole_word(word).search(draft.lexicon.texts[piece])]
    return np.asarray((cells & np.isin(draft.pieces, holding)).any(axis=1))


def _merge_twins(draft: Draft) -> None:
    """Tags that now have one name appear once, where the first stood."""
    cells = np.flatnonzero(draft.real)
    owners = cells // draft.pieces.shape[1] * len(draft.lexicon.texts) + draft.pieces.take(cells)
    draft.statuses.put(np.delete(cells, np.unique(owners, return_index=True)[1]), TagStatus.ABSENT)


def _as_caption(draft: Draft, row: int) -> Caption:
    """A row whose first cell is its main prompt."""
    texts = draft.lexicon.texts[np.where(draft.real[row], draft.pieces[row], 0)]
    roles = draft.roles[row]
    columns = (texts, draft.weights[row], draft.kinds[row], roles == Role.MAIN)
    body = map(Piece, *(column[roles != Role.TAIL].tolist() for column in columns))
    return Caption.of(list(body), "".join(texts[roles == Role.TAIL]))
