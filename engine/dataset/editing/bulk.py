"""Adding, removing and renaming tags in many images at once."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ...captions.caption import BARS, clean, split_tags
from ...captions.rules import TagTable, matchable, rule_pairs
from ...errors import TagloomError
from ...settings.editing import EditSettings
from ..dataset import Dataset
from ..formats.reader import YAML
from ..search import TagIndex, tags_of
from .caption_files import CaptionFiles, Document, Sidecars, editable_folders, open_document
from .comma_list import CommaList, Entry, Sections, as_one_tag, renamed_in_place, with_tags
from .journal import apply_changes
from .text_file import Change, TextFile


@dataclass(frozen=True)
class TagEdit(EditSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        if any(BARS in (text or "") for text in (self.add_tags, self.rename_tags, self.trigger)):
            raise TagloomError(f"A tag cannot hold {BARS}", "Take it out.")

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
    def added(self) -> list[Entry]:
        return _typed(self.add_tags)

    @cached_property
    def leading(self) -> list[Entry]:
        return _typed(self.trigger)

    @cached_property
    def _names(self) -> TagTable:
        renamed = rule_pairs("rename_tags", [e.written for e in _typed(self.rename_tags)], "->|→", "old tag -> new tag")
        removed = [(name, "") for name in split_tags(self.remove_tags or "")]
        return TagTable(removed + [(clean(old), new) for old, new in renamed])

    @cached_property
    def new_name(self) -> Callable[[str], str | None]:
        """For a tag as it is written. It gives empty text for one that goes, and None for one that stays."""
        return cache(lambda written: self._names.get(clean(written), True))

    def without_old_tags(self, sections: Sections, separator: str | None) -> Sections:
        """Patterns spare sentences. A tag that is renamed to one that is there already goes."""
        names = [[None if entry.is_sentence else self.new_name(entry.written) for entry in part] for part in sections]
        if all(name is None for part in names for name in part):
            return sections
        pairs = [list(zip(*both, strict=True)) for both in zip(sections, names, strict=True)]
        present = {entry.text for part in pairs for entry, name in part if name is None}
        edited = Sections([], [], [])
        for part, kept in zip(pairs, edited, strict=True):
            for entry, name in part:
                if name is None:
                    kept.append(entry)
                elif name and clean(name) not in present:
                    present.add(clean(name))
                    kept.append(entry._replace(written=as_one_tag(name, separator)))
        return edited

    def with_new_tags(self, sections: Sections, present: set[str], has_head: bool, separator: str | None) -> Sections:
        """`present` are the matchable names of all the image's tags."""
        head, tags, tail = sections
        new = (entry.written for entry in self.added if matchable(entry.text) not in present)
        tags = with_tags(tags, [Entry(as_one_tag(text, separator)) for text in new])
        names = [matchable(entry.text) for entry in self.leading]
        if names and [matchable(entry.text) for entry in (head if has_head else tags)[: len(names)]] != names:
            head, tags, tail = ([e for e in part if matchable(e.text) not in names] for part in (head, tags, tail))
            head = [*(Entry(as_one_tag(entry.written, separator)) for entry in self.leading), *head]
        return Sections(head, tags, tail)


class EditPlan(NamedTuple):
    title: str
    changes: dict[str, list[Change]]  # by the dataset's folder
    chosen: int  # images
    changed: int
    out_of_reach: int  # images whose tags come from a folder's file or a metadata file

    def describe(self, done: bool) -> str:
        verb = "changed" if done else "would change"
        words = f"{self.title[0].upper()}{self.title[1:]} {verb} {self.changed} of {self.chosen} images."
        if self.out_of_reach:
            words += f" {self.out_of_reach} get their tags from a folder's YAML or a metadata file: edit that."
        return words

    def apply(self) -> str:
        for root, changes in self.changes.items():
            apply_changes(root, self.title, changes)
        return self.describe(done=True)


def chosen_rows(index: TagIndex, with_tag: str | None, without_tag: str | None, folder: str | None) -> list[int]:
    chosen = index.in_folder(folder) if folder else np.ones(len(index.examples), bool)
    for tag in split_tags(with_tag or ""):
        chosen &= index.with_tag(tag)
    for tag in split_tags(without_tag or ""):
        chosen &= ~index.with_tag(tag)
    return np.flatnonzero(chosen).tolist()


def plan_edit(dataset: Dataset, rows: Sequence[int], edit: TagEdit) -> EditPlan:
    """Nothing is written yet."""
    if not edit.title:
        raise TagloomError("Nothing is to be changed", "Name tags to add, remove or rename, or a trigger.")
    files = CaptionFiles(dataset)
    examples = {example.path: example for example in map(dataset.examples.__getitem__, rows)}
    changes: dict[str, dict[str, Change]] = defaultdict(dict)
    is_for_all = len(rows) == len(dataset.examples)
    if is_for_all:
        _plan_folder_files(dataset, edit, changes)
    owned = {image: tags_of(example.caption) for image, example in examples.items()}
    renamed = {tag for tag in set().union(*owned.values()) if edit.new_name(tag) not in (None, tag)}
    changed = 0
    out_of_reach = 0
    for image, tags in owned.items():
        has_old_tags = not renamed.isdisjoint(tags)
        if not (has_old_tags or edit.added or edit.leading):
            continue
        sidecars = files.of(image)
        if sidecars.is_listed:
            out_of_reach += 1
            continue
        own = _plain_change(sidecars, edit) or _changes(sidecars.editable(), tags, edit, sidecars.reader.separator)
        changes[sidecars.root] |= {change.path: change for change in own}
        if own or (has_old_tags and is_for_all and sidecars.inherited):
            changed += 1
        elif has_old_tags and sidecars.inherited:
            out_of_reach += 1
    listed = {root: list(by_path.values()) for root, by_path in changes.items()}
    return EditPlan(edit.title, listed, len(examples), changed, out_of_reach)


def _plain_change(files: Sidecars, edit: TagEdit) -> list[Change]:
    """The commonest edit, without taking the caption apart. Empty where that is needed."""
    paths = files.paths
    if edit.added or edit.leading or len(paths) != 1 or paths[0].lower().endswith(YAML):
        return []
    file = TextFile.read(paths[0], files.reader.settings.caption_encoding)
    text = renamed_in_place(file.text, files.reader.settings.caption_separator, edit.new_name)
    return file.changed(text) if text else []


def _changes(
    documents: list[tuple[TextFile, Document]], tags: list[str], edit: TagEdit, separator: str | None
) -> list[Change]:
    changes = []
    for number, (file, document) in enumerate(documents):
        sections = edit.without_old_tags(document.sections, separator)
        if number == 0 and (edit.added or edit.leading):
            names = (edit.new_name(tag) for tag in tags)
            present = {matchable(tag if name is None else clean(name)) for tag, name in zip(tags, names, strict=True)}
            sections = edit.with_new_tags(sections, present, document.has_head, separator)
        if sections != document.sections:
            changes += file.changed(document.rewritten(sections))
    return changes


def _plan_folder_files(dataset: Dataset, edit: TagEdit, changes: dict[str, dict[str, Change]]) -> None:
    """Where every image is meant, the tags that folders hand down are renamed and removed too."""
    for path in dataset.files:
        stem, suffix = os.path.splitext(path.lower())
        if suffix in YAML and os.path.basename(stem) in ("global", "local"):
            source = next(
                s for s in reversed(editable_folders(dataset)) if path.startswith(os.path.join(str(s.data), ""))
            )
            document = open_document(file := TextFile.read(path, source.caption_encoding), source)
            for change in file.changed(document.rewritten(edit.without_old_tags(document.sections, None))):
                changes[str(source.data)][path] = change


def _typed(text: str | None) -> list[Entry]:
    return [entry._replace(place=None) for entry in CommaList(text or "", None, False).entries]
