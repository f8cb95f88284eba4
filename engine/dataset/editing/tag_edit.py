"""What one edit makes of a line's tags. It reaches into wildcards, so that it holds for whatever is drawn."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

from ...captions.caption import BARS, clean
from ...captions.rules import TagTable, check_stars, matchable, rule_pairs
from ...captions.sentences import TRIGGER_PLACE
from ...captions.trigger import whole_word
from ...errors import TagloomError
from ...settings import DatasetSettings
from ...settings.editing import EditSettings
from .comma_list import CaptionEntry, CommaList, Sections, as_one_tag, entries_of, with_tags
from .weights import find_weight, typed_entries
from .wildcards import find_wildcards, is_one_wildcard, wildcard_of

NewName = Callable[[str], str | None]  # empty text for a tag that goes, and None for one that stays
_MOST_OUTCOMES = 10_000  # of the wildcards in one tag
_MOST_WILDCARDS = 100


@dataclass(frozen=True)
class TagEdit(EditSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        if any(BARS in (text or "") for text in (self.add_tags, self.rename_tags, self.trigger)):
            raise TagloomError(f"A tag cannot hold {BARS}", "Take it out.")
        if any(entry.weight != 1 for entry in self.leading):
            raise TagloomError("A trigger stands first, so it takes no weight", "Take the weight out.")

    @cached_property
    def title(self) -> str:
        parts = {
            "renaming": self.rename_tags,
            "removing": self.remove_tags,
            "adding": self.add_tags,
            "the trigger": self.trigger,
        }
        return " and ".join(f"{verb} {text.strip()}" for verb, text in parts.items() if text)

    @cached_property
    def added(self) -> list[CaptionEntry]:
        return typed_entries(self.add_tags or "", None, False)

    @cached_property
    def leading(self) -> list[CaptionEntry]:
        return typed_entries(self.trigger or "", None, False)

    @cached_property
    def _names(self) -> TagTable:
        renamed = rule_pairs("rename_tags", _listed(self.rename_tags), "->|→", "old tag -> new tag")
        for old, new in renamed:
            if find_weight(new) and "*" not in old:
                raise TagloomError(f"A new name takes no weight: '{new[:40]}'", "Rename it, then add it with a weight.")
            check_stars(old, new)
        removed = [(name, "") for name in _listed(self.remove_tags)]
        return TagTable([(clean(old), new) for old, new in removed + renamed])

    @cached_property
    def new_name(self) -> NewName:
        """For a tag as it is written."""
        return cache(self._new_name)

    def _new_name(self, written: str) -> str | None:
        text = CaptionEntry(written).text
        # A pattern is held against each of a wildcard's outcomes, and not against its braces and bars.
        name = self._names.renamed(text, patterns=not find_wildcards(text))
        if name and "\\(" in written and name != self._names.get(text, True):  # a star carried brackets
            return clean(name).replace("(", "\\(").replace(")", "\\)")
        return name

    def without_old_tags(self, line: Sections, settings: DatasetSettings) -> Sections:
        if not (self.rename_tags or self.remove_tags):
            return line
        return _renamed(line, self.new_name, set(), settings)

    def with_places_filled(self, line: Sections, settings: DatasetSettings) -> Sections:
        if not self.leading:
            return line
        separator = settings.caption_separator
        comma = separator or ", "
        trigger = comma.join(as_one_tag(entry.written, separator) for entry in self.leading)

        def filled(entry: CaptionEntry) -> CaptionEntry:
            return entry._replace(written=entry.written.replace(TRIGGER_PLACE, trigger))

        return Sections._make(list(map(filled, section)) for section in line)

    def with_added(self, line: Sections, present: set[str], settings: DatasetSettings) -> Sections:
        """`present` are the matchable names of the tags that other files give this line."""
        present = present | {matchable(entry.text) for entry in entries_of([line])}
        new = {matchable(entry.text): entry for entry in self.added if matchable(entry.text) not in present}
        if not new:
            return line
        head, tags, tail = _without(line, set(new), settings)  # a wildcard would draw it a second time
        entries = [CaptionEntry(as_one_tag(entry.written, settings.caption_separator)) for entry in new.values()]
        return Sections(head, with_tags(tags, entries), tail)

    def with_trigger(self, line: Sections, has_head: bool, fixed: list[str], settings: DatasetSettings) -> Sections:
        """`fixed` are the main prompts and sentences that other files give this line."""
        entries = entries_of([line])
        names = [matchable(entry.text) for entry in self.leading]
        if [matchable(entry.text) for entry in entries[: len(names)]] == names and (line.head or not has_head):
            return line
        mains = line.head if has_head else line.tags[:1]
        own = [*mains, *(entry for entry in entries if entry.is_sentence)]
        texts = [*fixed, *(entry.text for entry in own)]
        missing = [word for word in self.leading if not any(_always_holds(text, word.text) for text in texts)]
        if not missing:
            return line
        opening = mains[0].text if mains and not has_head else ""
        only_some_choices_hold_it = any(whole_word(word.text).search(opening) for word in missing)
        if only_some_choices_hold_it and find_wildcards(opening):
            add = partial(self.with_trigger, has_head=False, fixed=fixed, settings=settings)
            main = _with_each_choice(mains[0], add, settings)
            return line._replace(tags=[main, *line.tags[1:]])
        # Parts that stand first by themselves move too, so that all keep the order that they were typed in.
        first = {matchable(entry.text) for entry in mains}
        words = [word for word in self.leading if word in missing or matchable(word.text) in first]
        head, tags, tail = _without(line, {matchable(word.text) for word in words}, settings)
        leading = [CaptionEntry(as_one_tag(word.written, settings.caption_separator)) for word in words]
        return Sections([*leading, *head], tags, tail)


def _listed(text: str | None) -> list[str]:
    return [entry.written for entry in CommaList(text or "", None, False).entries]


def _always_holds(text: str, trigger: str) -> bool:
    """Whichever choices its wildcards draw."""
    wildcards = find_wildcards(text)
    for wildcard in reversed(wildcards):
        if all(_always_holds(choice, trigger) for choice in wildcard.choices):
            return True
        text = f"{text[: wildcard.start]},{text[wildcard.end :]}"
    return bool(whole_word(trigger).search(text))


def _without(line: Sections, names: set[str], settings: DatasetSettings) -> Sections:
    def new_name(written: str) -> str | None:
        if matchable(CaptionEntry(written).text) in names:
            return ""
        return None

    return _renamed(line, new_name, set(), settings)


def _renamed(line: Sections, new_name: NewName, around: set[str], settings: DatasetSettings) -> Sections:
    """Sentences are spared. A tag that is renamed to one that is there already goes.

    `line` may be a wildcard's choice. `around` are then the tags that are drawn with it.
    """
    names = {entry.written: new_name(entry.written) for entry in entries_of([line]) if not entry.is_sentence}
    present = around | {entry.text for entry in entries_of([line]) if names.get(entry.written) is None}
    gained = set()
    edited = Sections([], [], [])
    for section, kept in zip(line, edited, strict=True):
        for entry in section:
            if (name := names.get(entry.written)) is None:
                kept.append(entry)
            elif name and clean(name) not in present:
                present.add(clean(name))
                gained.add(clean(name))
                kept.append(entry._replace(written=as_one_tag(name, settings.caption_separator)))

    def new_name_of_choice(written: str) -> str | None:
        name = new_name(written)
        if name is None and clean(written) in gained:
            return ""
        return name

    def renamed_choice(choice: Sections) -> Sections:
        return _renamed(choice, new_name_of_choice, present, settings)

    def finished(entry: CaptionEntry) -> CaptionEntry:
        if "|" not in entry.written or entry.text in gained:
            return entry
        if entry.is_sentence and not is_one_wildcard(entry.written):
            return entry
        return _with_each_choice(entry, renamed_choice, settings)

    return Sections._make([entry for entry in map(finished, kept) if entry.written] for kept in edited)


def _with_each_choice(
    entry: CaptionEntry, edit: Callable[[Sections], Sections], settings: DatasetSettings
) -> CaptionEntry:
    """Edits the choices of its first wildcard, each with the words beside that. It is empty if nothing is left."""
    wildcards = find_wildcards(entry.written)
    if not wildcards:
        return entry
    if entry.written.count("{") > _MOST_WILDCARDS or _outcome_count(entry.written) > _MOST_OUTCOMES:
        raise TagloomError("one tag has too many wildcards to edit", "Put commas between them, or edit it by hand.")
    before = entry.written[: wildcards[0].start]
    after = entry.written[wildcards[0].end :]
    choices = [before + choice + after for choice in wildcards[0].choices]
    edited = []
    for choice in choices:
        listed = CommaList(choice, settings.caption_separator, settings.keep_sentences)
        edited.append(listed.rewritten(entries_of([edit(Sections([], listed.entries, []))])))
    if edited == choices:
        return entry
    if not any(map(str.strip, edited)):
        return entry._replace(written="")
    if all(choice.startswith(before) and choice[len(before) :].endswith(after) for choice in edited):
        middles = [choice[len(before) :].removesuffix(after) for choice in edited]
        if BARS not in "|".join(middles):
            return entry._replace(written=before + wildcard_of(middles) + after)
    return entry._replace(written=wildcard_of(edited))  # {red|blu} hair has become {red hair|fur}


def _outcome_count(text: str) -> int:
    return math.prod(sum(map(_outcome_count, wildcard.choices)) for wildcard in find_wildcards(text))
