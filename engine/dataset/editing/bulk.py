"""Adding, removing and renaming tags in many images at once."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...captions.caption import Caption, split_tags
from ...captions.rules import matchable
from ...captions.sentences import TRIGGER_PLACE
from ...captions.trigger import fixed_texts
from ...errors import TagloomError, blaming
from ..dataset import Dataset
from ..formats.reader import YAML
from ..search import TagIndex, tags_of
from .caption_files import CaptionFiles, Document, Sidecars, editable_folders, lines_take_no_weights, open_document
from .comma_list import CaptionEntry, Sections, TextCaption, as_one_tag, entries_of, with_tags
from .tag_edit import TagEdit
from .text_file import Change, TextFile
from .undo import apply_changes

__all__ = ["EditPlan", "TagEdit", "chosen_rows", "plan_edit"]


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
    if folder:
        chosen = index.in_folder(folder)
    else:
        chosen = np.ones(len(index.examples), bool)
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
    owned = {image: _written_tags(example.caption) for image, example in examples.items()}
    every_tag = set().union(*owned.values())
    renamed = {tag for tag in every_tag if edit.new_name(tag) not in (None, tag)}
    parts_of_wildcards = {tag for tag in every_tag if "|" in tag}
    changed = 0
    out_of_reach = 0
    for image, tags in owned.items():
        has_old_tags = not renamed.isdisjoint(tags)
        if not (has_old_tags or edit.added or edit.leading) and parts_of_wildcards.isdisjoint(tags):
            continue
        sidecars = files.of(image)
        if sidecars.is_listed:
            if has_old_tags or edit.added or edit.leading:
                out_of_reach += 1
            continue
        own = _changes(sidecars, edit, is_for_all)
        changes[sidecars.root] |= {change.path: change for change in own}
        if own or (has_old_tags and is_for_all and sidecars.inherited):
            changed += 1
        elif has_old_tags and sidecars.inherited:
            out_of_reach += 1
    listed = {root: list(by_path.values()) for root, by_path in changes.items()}
    return EditPlan(edit.title, listed, len(examples), changed, out_of_reach)


def _written_tags(caption: Caption) -> list[str]:
    tags = tags_of(caption)
    for line in caption.lines:
        tags += tags_of(line)
    return tags


def _changes(files: Sidecars, edit: TagEdit, folders_are_edited: bool) -> list[Change]:
    settings = files.reader.settings
    pairs = files.editable()
    documents = [document for _, document in pairs]
    with blaming(files.image):
        # For each file, each of its lines.
        edited = [[edit.without_old_tags(line.sections, settings) for line in one.lines] for one in documents]
        if edit.leading:
            _add_trigger(files, documents, edited, edit)
        if edit.added:
            inherited = files.inherited
            if folders_are_edited:
                inherited = [tag for tag in inherited if edit.new_name(tag) is None]
            present = {matchable(tag) for tag in inherited}
            for lines in edited[1:]:
                present |= set.intersection(*({matchable(e.text) for e in entries_of([line])} for line in lines))
            edited[0] = [edit.with_added(line, present, settings) for line in edited[0]]
    if any(entry.weight != 1 for entry in edit.added):
        if several := [file for file, document in pairs if len(document.lines) > 1]:
            raise lines_take_no_weights(several[0])
        return files.changes_for(_with_weights(files, documents, edited, edit))
    changes = []
    for (file, document), lines in zip(pairs, edited, strict=True):
        if lines != [line.sections for line in document.lines]:
            changes += file.changed(document.with_lines(lines))
    return files.checked(changes)


def _add_trigger(files: Sidecars, documents: list[Document], edited: list[list[Sections]], edit: TagEdit) -> None:
    """To each line of the file that gives the main prompt."""
    settings = files.reader.settings
    with_main = (n for n, one in enumerate(documents) if isinstance(one, TextCaption) or edited[n][0].head)
    number = next(with_main, 0)
    fixed = [text for layer in files.around.layers if layer.caption for text in fixed_texts(layer.caption)]
    for lines in edited[number + 1 :]:
        if len(lines) == 1:
            fixed += [entry.text for entry in entries_of(lines) if entry.is_sentence]
    fixed = [text.replace(TRIGGER_PLACE, edit.trigger or "") for text in fixed]
    for lines in edited:
        lines[:] = [edit.with_places_filled(line, settings) for line in lines]
    has_heads = [line.has_head for line in documents[number].lines]
    both = zip(edited[number], has_heads, strict=True)
    edited[number] = [edit.with_trigger(line, has_head, fixed, settings) for line, has_head in both]


def _with_weights(files: Sidecars, documents: list[Document], edited: list[list[Sections]], edit: TagEdit) -> Sections:
    """The image's whole caption, in which each added tag has the weight that was typed with it."""
    head: list[CaptionEntry] = []
    tags: list[CaptionEntry] = []
    tail: list[CaptionEntry] = []
    for document, lines in zip(documents, edited, strict=True):
        mains, rest, ending = lines[0]
        if not document.has_head and not mains:
            mains, rest = rest[:1], rest[1:]
        if head:  # a main prompt that loses becomes a tag
            tags += mains
        head = head or mains
        tags += rest
        tail += ending
    separator = files.reader.separator
    weighted = {matchable(entry.text): entry for entry in edit.added if entry.weight != 1}
    own = {matchable(entry.text) for entry in (*head, *tags, *tail)}
    inherited = [CaptionEntry(as_one_tag(e.written, separator)) for name, e in weighted.items() if name not in own]
    tags = with_tags(tags, inherited)
    tags = [entry._replace(weight=weighted.get(matchable(entry.text), entry).weight) for entry in tags]
    return Sections._make([entry._replace(place=None) for entry in part] for part in (head, tags, tail))


def _plan_folder_files(dataset: Dataset, edit: TagEdit, changes: dict[str, dict[str, Change]]) -> None:
    """Where every image is meant, the tags that folders hand down are renamed and removed too."""
    for path in dataset.files:
        stem, suffix = os.path.splitext(path.lower())
        if suffix in YAML and os.path.basename(stem) in ("global", "local"):
            source = next(
                s for s in reversed(editable_folders(dataset)) if path.startswith(os.path.join(str(s.data), ""))
            )
            file = TextFile.read(path, source.caption_encoding)
            document = open_document(file, source)
            with blaming(path):
                sections = edit.without_old_tags(document.sections, source)
            for change in file.changed(document.with_lines([sections])):
                changes[str(source.data)][path] = change
