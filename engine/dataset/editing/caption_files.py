"""The files that hold each image's own caption, and changes to them. What folder files add is never copied."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...captions.caption import MAX_TAGS, Caption, as_line
from ...errors import TagloomError, blaming
from ...files import decode
from ...settings import DatasetSettings
from ..dataset import Dataset
from ..formats.folder import Surroundings, surroundings
from ..formats.layers import merge
from ..formats.reader import YAML, Reader, sidecar_paths
from ..formats.side_files import NO_CAPTIONS
from ..formats.yaml_captions import read_yaml_layer
from .comma_list import CommaList, Sections, TextCaption, entries_of
from .differences import placed, spread_over_lines
from .text_file import Change, TextFile
from .yaml_writing import YamlCaption

Document = TextCaption | YamlCaption
# A text caption that gets a weight becomes YAML with this line. It becomes text again when its last weight goes.
_FROM_TEXT = "use_keep_tags: true\n"


def editable_folders(dataset: Dataset) -> list[DatasetSettings]:
    if not (folders := [source for source in dataset.sources if os.path.isdir(str(source.data))]):
        raise TagloomError("This dataset is a list or a config file", "To edit captions, load the image folder.")
    return folders


class CaptionFiles:
    """It looks at each folder once."""

    def __init__(self, dataset: Dataset) -> None:
        self._readers = [Reader(source, str(source.data), {}) for source in editable_folders(dataset)]
        self._folders: dict[str, tuple[Reader, Surroundings]] = {}

    def of(self, image: str) -> "Sidecars":
        if (folder := os.path.dirname(image)) not in self._folders:
            within = [reader for reader in self._readers if Path(image).is_relative_to(str(reader.settings.data))]
            if not within:
                raise TagloomError("This image comes from a list or a config file", "To edit it, load its folder.")
            self._folders[folder] = within[-1], surroundings(within[-1], str(within[-1].settings.data), folder)
        return Sidecars(image, *self._folders[folder])


@dataclass
class Sidecars:
    image: str
    reader: Reader
    around: Surroundings

    @property
    def root(self) -> str:
        return str(self.reader.settings.data)

    @property
    def is_listed(self) -> bool:
        """In a metadata file, which Tagloom does not write to."""
        return self.image in self.around.listed

    @property
    def inherited(self) -> list[str]:
        """The tags that its folders' files add."""
        return [piece for layer in self.around.layers if layer.caption for piece in layer.caption.pieces]

    @property
    def paths(self) -> list[str]:
        """Strongest first."""
        name = os.path.basename(self.image)
        kinds = (YAML, self.reader.settings.caption_suffixes)
        return [path for suffixes in kinds for path in sidecar_paths(self.around.files, name, suffixes)]

    @cached_property
    def documents(self) -> list[tuple[TextFile, Document]]:
        files = (TextFile.read(path, self.reader.settings.caption_encoding) for path in self.paths)
        return [(file, open_document(file, self.reader.settings)) for file in files]

    @property
    def written(self) -> list[tuple[TextFile, Document]]:
        """Those that hold some of the caption."""
        return [(file, document) for file, document in self.documents if any(document.sections)]

    def editable(self) -> list[tuple[TextFile, Document]]:
        """At least one. An image without a caption file gets one that starts with the words of its folder or name."""
        if self.is_listed:
            raise TagloomError("This image is in a metadata file", "Edit its caption there.")
        if texts := self.written or [pair for pair in self.documents if isinstance(pair[1], TextCaption)]:
            return texts
        settings = self.reader.settings
        text = as_line(self.words(), settings.caption_separator) + "\n"
        return [(TextFile(self._new_path(settings.caption_suffixes[0]), None, text), TextCaption(text, settings))]

    def words(self) -> Caption:
        """They count only while the image has no caption of its own."""
        if self.around.words or self.inherited:
            return self.around.words or Caption()
        return self.reader.example(self.image, [], []).caption

    def checked(self, changes: list[Change]) -> list[Change]:
        """Refuses changes after which the image's caption could no longer be read."""
        content = {file.path: file.data for file, _ in self.documents} | {path: new for path, _, new in changes}
        size = sum(len(data or b"") for data in content.values())
        if size + len(self.inherited) < MAX_TAGS:  # each tag takes a byte at least
            return changes
        layers = []
        with blaming(self.image):
            for path, data in content.items():
                text = decode(path, data or b"", self.reader.settings.caption_encoding)[0]
                if path.lower().endswith(YAML):
                    layers.append(read_yaml_layer(path, text, self.reader.separator)[0])
                else:
                    layers.append(self.reader.text_layer(path, text))
            merge("", self.image, layers, self.around.layers)
        return changes

    def changes_for(self, wanted: Sections) -> list[Change]:
        """So that its own caption is `wanted`, whose entries have no places. Tags that stay keep their bytes."""
        (file, document), *others = self.editable()
        changes = []
        spellings = {entry.text: entry.written for entry in entries_of([document.sections])}
        weighted = {entry.text for entry in wanted.tags if entry.weight != 1}
        elsewhere = set()
        for other_file, other in others:
            kept = _kept_in_weaker_file(other_file, other, document, wanted)
            elsewhere |= {entry.text for entry in entries_of(kept)}
            changes += other_file.changed(other.with_lines(kept))
        elsewhere -= set(spellings)
        wanted = Sections._make([entry for entry in section if entry.text not in elsewhere] for section in wanted)
        wanted = Sections._make([e._replace(written=spellings.get(e.text, e.written)) for e in part] for part in wanted)
        for other_file, _ in others:
            other_file.check_recoding(" ".join(e.written for e in entries_of([wanted]) if e.text not in spellings))
        if isinstance(document, TextCaption) and weighted:
            _check_move_to_yaml(file, document, wanted)
            removal = [] if file.data is None else file.changed(None)
            changes = [*self._as_yaml(wanted), *changes, *removal]
        elif isinstance(document, YamlCaption) and not (weighted or others) and _was_text(file, document, wanted):
            changes = [*self._as_text(wanted), *file.changed(None)]
        else:
            changes = file.changed(document.with_lines(_lines_for(document, wanted))) + changes
        return self.checked(changes)

    def _as_yaml(self, wanted: Sections) -> list[Change]:
        yamls = (file for file, document in self.documents if isinstance(document, YamlCaption))
        file = next(yamls, TextFile(self._new_path(".yaml"), None, ""))
        if "use_keep_tags" in file.text:
            text = file.text
        else:
            text = f"{file.text.rstrip()}\n{_FROM_TEXT}".lstrip("\n")
        return file.changed(YamlCaption(file.path, text, self.reader.settings).rewritten(wanted))

    def _as_text(self, wanted: Sections) -> list[Change]:
        settings = self.reader.settings
        texts = (file for file, document in self.documents if isinstance(document, TextCaption))
        file = next(texts, TextFile(self._new_path(settings.caption_suffixes[0])))
        return file.changed(TextCaption(file.text, settings).with_lines([wanted]))

    def _new_path(self, suffix: str) -> str:
        stem = os.path.splitext(next(iter(self.paths), self.image))[0]
        if os.path.basename(stem).lower() in NO_CAPTIONS:
            return self.image + suffix
        return stem + suffix


def open_document(file: TextFile, settings: DatasetSettings) -> Document:
    if file.path.lower().endswith(YAML):
        return YamlCaption(file.path, file.text, settings)
    return TextCaption(file.text, settings)


def _was_text(file: TextFile, document: YamlCaption, wanted: Sections) -> bool:
    """And holds nothing that text could not."""
    has_more = document.keys - {"main_prompt", "tags", "use_keep_tags"} or re.search(r"(^|\s)#", file.text)
    has_commas = any(len(CommaList(entry.text, None, False).entries) > 1 for entry in wanted.tags)
    return "use_keep_tags" in document.keys and not has_more and not has_commas


def _kept_in_weaker_file(file: TextFile, document: Document, strongest: Document, wanted: Sections) -> list[Sections]:
    """Its lines. What changes moves to the strongest file, unless that would put one line's tag into every draw."""
    lines = [line.sections for line in document.lines]
    if len(lines) == 1:
        plain = {entry.text for entry in entries_of([wanted]) if entry.weight == 1}
        return [Sections._make([entry for entry in section if entry.text in plain] for section in lines[0])]
    own = {entry.text for entry in entries_of(lines)}
    stronger = {entry.text for entry in entries_of([strongest.sections])}
    if any(entry.weight != 1 and entry.text in own - stronger for entry in wanted.tags):
        raise lines_take_no_weights(file)
    if strongest.sections.head or not strongest.has_head:
        stronger |= {entry.text for entry in wanted.head}
    entries = [e for e in entries_of([wanted]) if e.text in own or (e.text not in stronger and e.weight == 1)]
    return spread_over_lines(lines, [entry._replace(weight=1) for entry in entries])


def _check_move_to_yaml(file: TextFile, document: TextCaption, wanted: Sections) -> None:
    if len(document.lines) > 1:
        raise lines_take_no_weights(file)
    if document.generation_settings:
        cause = "a weight needs a YAML file, which has no place for a webui's generation settings"
        raise TagloomError(cause, "Take those out of the file, or use the tag_weights setting.", file.path)
    if wanted.tail:
        cause = "a weight needs a YAML file, which has no ending"
        raise TagloomError(cause, "Move the ending into the tags.", file.path)
    if any(entry.is_sentence for entry in wanted.tags):
        cause = "a weight needs a YAML file, where the sentences would be shuffled"
        raise TagloomError(cause, "Leave out the weights, or move the sentences into the main prompt.", file.path)
    file.check_recoding(" ".join(entry.written for entry in entries_of([wanted])))


def lines_take_no_weights(file: TextFile) -> TagloomError:
    cause = "a weight needs a YAML file, which would merge this caption's lines"
    return TagloomError(cause, "Use the tag_weights setting, or put the caption on one line first.", file.path)


def _lines_for(document: Document, wanted: Sections) -> list[Sections]:
    if len(document.lines) > 1:
        return spread_over_lines([line.sections for line in document.lines], entries_of([wanted]))
    if not document.has_head:
        wanted = Sections([], entries_of([wanted]), [])
    return [Sections._make(map(placed, document.sections, wanted))]
