"""The files that hold each image's own caption, and changes to them. What folder files add is never copied."""

import os
import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from ...captions.caption import Caption, as_line
from ...errors import TagloomError
from ...settings import DatasetSettings
from ..dataset import Dataset
from ..formats.folder import Surroundings, surroundings
from ..formats.reader import YAML, Reader, sidecar_paths
from ..formats.side_files import NO_CAPTIONS
from .comma_list import Entry, Sections, TextCaption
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

    def changes_for(self, wanted: Sections) -> list[Change]:
        """So that its own caption is `wanted`, whose entries have no places. Tags that stay keep their bytes."""
        (file, document), *others = self.editable()
        changes = []
        plain = {entry.text for section in wanted for entry in section if entry.weight == 1}
        elsewhere = set()
        for other_file, other in others:
            kept = Sections._make([entry for entry in section if entry.text in plain] for section in other.sections)
            elsewhere |= {entry.text for section in kept for entry in section}
            changes += other_file.changed(other.rewritten(kept))
        elsewhere -= {entry.text for section in document.sections for entry in section}
        wanted = Sections._make([entry for entry in section if entry.text not in elsewhere] for section in wanted)
        spellings = {entry.text: entry.written for section in document.sections for entry in section}
        wanted = Sections._make([e._replace(written=spellings.get(e.text, e.written)) for e in part] for part in wanted)
        has_weights = any(entry.weight != 1 for entry in wanted.tags)
        if isinstance(document, TextCaption) and has_weights:
            return [*self._as_yaml(wanted), *changes, *(file.changed(None) if file.data is not None else [])]
        if isinstance(document, YamlCaption) and not (has_weights or others) and _was_text(file, document, wanted):
            return [*self._as_text(wanted), *file.changed(None)]
        if not document.has_head:
            wanted = Sections([], [*wanted.head, *wanted.tags, *wanted.tail], [])
        return file.changed(document.rewritten(Sections._make(map(_placed, document.sections, wanted)))) + changes

    def _as_yaml(self, wanted: Sections) -> list[Change]:
        if wanted.tail:
            raise TagloomError("A weight needs a YAML file, which has no ending", "Move the ending into the tags.")
        if any(entry.is_sentence for entry in wanted.tags):
            remedy = "Leave out the weights, or move the sentences into the main prompt."
            raise TagloomError("A weight needs a YAML file, where the sentences would be shuffled", remedy)
        yamls = (file for file, document in self.documents if isinstance(document, YamlCaption))
        file = next(yamls, TextFile(self._new_path(".yaml"), None, ""))
        text = file.text if "use_keep_tags" in file.text else f"{file.text.rstrip()}\n{_FROM_TEXT}".lstrip("\n")
        return file.changed(YamlCaption(file.path, text, self.reader.settings).rewritten(wanted))

    def _as_text(self, wanted: Sections) -> list[Change]:
        settings = self.reader.settings
        texts = (file for file, document in self.documents if isinstance(document, TextCaption))
        file = next(texts, TextFile(self._new_path(settings.caption_suffixes[0])))
        return file.changed(TextCaption(file.text, settings).rewritten(wanted))

    def _new_path(self, suffix: str) -> str:
        stem = os.path.splitext(next(iter(self.paths), self.image))[0]
        return (self.image if os.path.basename(stem).lower() in NO_CAPTIONS else stem) + suffix


def open_document(file: TextFile, settings: DatasetSettings) -> Document:
    if file.path.lower().endswith(YAML):
        return YamlCaption(file.path, file.text, settings)
    return TextCaption(file.text, settings)


def _was_text(file: TextFile, document: YamlCaption, wanted: Sections) -> bool:
    """And holds nothing that text could not."""
    has_more = document.keys - {"main_prompt", "tags", "use_keep_tags"} or re.search(r"(^|\s)#", file.text)
    return "use_keep_tags" in document.keys and not has_more and not any("," in entry.text for entry in wanted.tags)


def _placed(old: list[Entry], new: list[Entry]) -> list[Entry]:
    """Each of `new` with the place of the entry that it is, or that it replaces."""
    placed = list(new)
    matcher = SequenceMatcher(None, [entry.text for entry in old], [entry.text for entry in new], autojunk=False)
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        places = iter(range(new_start, new_end))
        for before in old[old_start:old_end]:
            place = next((place for place in places if new[place].is_sentence == before.is_sentence), None)
            if place is not None:
                written = before.written if before.text == new[place].text else new[place].written
                placed[place] = new[place]._replace(written=written, place=before.place)
    return placed
