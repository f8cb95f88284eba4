"""One image's caption as the editor holds it: a main prompt, a tag on each line, and an ending."""

import hashlib
import os
from typing import NamedTuple

from ...captions.caption import BARS, JOINER, Caption, clean, split_tags
from ...captions.sentences import is_closed
from ...errors import TagloomError
from ...files import read_bytes
from ..formats.layers import merge
from ..formats.reader import YAML
from ..formats.yaml_captions import WEIGHT, read_yaml_layer
from ..images.loading import is_image
from .caption_files import Sidecars
from .comma_list import CaptionEntry, CommaList, Sections, entries_of
from .text_file import TextFile, line_end_of
from .undo import apply_changes
from .weights import find_weight, typed_entries
from .wildcards import find_wildcards
from .yaml_writing import weight_text


class Fields(NamedTuple):
    main: str
    tags: str
    tail: str = ""


def stamp_of(files: Sidecars) -> str:
    """Changes with the files' content, and with how they are read."""
    content = [(path, read_bytes(path)) for path in files.paths]
    return hashlib.sha256(ascii((files.image, files.reader.settings, content)).encode()).hexdigest()


def own_caption(files: Sidecars) -> Caption:
    files.editable()  # refuses what cannot be edited
    layers = files.reader.sidecars(files.around.files, os.path.basename(files.image))
    if any(layer.caption for layer in layers):
        return merge("", files.image, layers).caption
    return files.words()


def inherited_tags(files: Sidecars) -> list[str]:
    own = own_caption(files).pieces
    return [piece for piece in dict.fromkeys(files.inherited) if piece not in own]


def sharing_images(files: Sidecars) -> list[str]:
    """The names of the others that read one of its caption files."""
    folder, name = os.path.split(files.image)
    stem = os.path.splitext(name)[0].lower()
    others = (other for other in files.around.files.files if other.lower().startswith(stem) and other != name)
    twins = (Sidecars(os.path.join(folder, other), files.reader, files.around) for other in others if is_image(other))
    return [os.path.basename(twin.image) for twin in twins if set(twin.paths) & set(files.paths)]


def fields_of(files: Sidecars) -> Fields:
    own = own_caption(files)
    (main, _), *tags = _with_whole_wildcards([(own.main, 1), *zip(own.tags, own.weights, strict=True)])
    lines = []
    for tag, weight in tags:
        needs_weight = weight != 1 or find_weight(tag)
        lines.append(f"{tag} * {weight_text(weight)}" if needs_weight else tag)
    return Fields(main, "\n".join(lines), own.tail)


def _with_whole_wildcards(pieces: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """Texts and weights, with those together again that a comma inside a wildcard has split."""
    wildcards = find_wildcards(JOINER.join(text for text, _ in pieces))
    whole: list[tuple[str, float]] = []
    offset = 0
    for text, weight in pieces:
        if any(wildcard.start < offset < wildcard.end for wildcard in wildcards):
            whole[-1] = (whole[-1][0] + JOINER + text, whole[-1][1])
        else:
            whole.append((text, weight))
        offset += len(text + JOINER)
    return whole


def save_fields(files: Sidecars, fields: Fields, stamp: str) -> str:
    """`stamp` is that of the files when the editing began. Returns what was done, in words."""
    _check_stamp(files, stamp)
    wanted = _sections(files, fields)
    is_as_shown = bool(files.written) and fields == fields_of(files)
    if is_as_shown or not (changes := files.changes_for(wanted)):
        return "Nothing has changed."
    apply_changes(files.root, f"the edit of {os.path.basename(files.image)}", changes)
    written = [change for change in changes if change.new is not None]
    words = [f"Saved to {' and '.join(os.path.basename(change.path) for change in written)}."]
    is_yaml = written[0].path.lower().endswith(YAML)
    if len(written) < len(changes) or written[0].old is None:
        words.append("Its tags are now shuffled by weight." if is_yaml else "It is plain text.")
    needs_bars = len(wanted.head) > 1 and not is_yaml
    if needs_bars and BARS.encode() not in (written[0].new or b""):
        kept = len(wanted.head) - 1
        words.append(f"In a text file the first comma ends the main prompt. To hold the rest, set keep_tags to {kept}.")
    return " ".join(words)


def broken_file(files: Sidecars) -> TextFile | None:
    """The first of its YAML files that cannot be read."""
    settings = files.reader.settings
    for file in (TextFile.read(path, settings.caption_encoding) for path in files.paths if path.lower().endswith(YAML)):
        try:
            files.reader.yaml_layer(file.path)
        except TagloomError:
            return file
    return None


def save_source(files: Sidecars, text: str, stamp: str) -> str:
    """Replaces the broken file's text, once that can be read."""
    _check_stamp(files, stamp)
    file = broken_file(files)
    assert file
    read_yaml_layer(file.path, text, files.reader.separator)
    name = os.path.basename(file.path)
    apply_changes(files.root, f"the repair of {name}", file.changed(text.replace("\n", line_end_of(file.text))))
    return f"Saved to {name}."


def _check_stamp(files: Sidecars, stamp: str) -> None:
    if stamp != stamp_of(files):
        cause = "its caption changed on disk meanwhile, or is now read in another way"
        raise TagloomError(cause, "Press Revert, then edit again.", files.image)


def _sections(files: Sidecars, fields: Fields) -> Sections:
    """A line that was there stays what it was."""
    settings = files.reader.settings
    documents = [document.sections for _, document in files.editable()]
    known = {entry.text: entry._replace(place=None, weight=1) for entry in entries_of(documents)}
    # The fields show every comma as this one, also within a wildcard.
    known |= {JOINER.join(split_tags(text)): entry for text, entry in known.items() if find_wildcards(text)}

    def entries(text: str) -> list[CaptionEntry]:
        if clean(text) in known:
            return [known[clean(text)]]
        if (weighted := find_weight(text)) and clean(weighted[1]) in known:
            return [known[clean(weighted[1])]._replace(weight=WEIGHT.parse(weighted[2]))]
        if BARS in text:
            raise TagloomError(f"A tag cannot hold {BARS}", "Take it out.")
        if weighted and (settings.caption_separator or "").isspace():
            return [entry._replace(weight=WEIGHT.parse(weighted[2])) for entry in entries(weighted[1])]
        found = typed_entries(text, settings.caption_separator, settings.keep_sentences)
        if len(found) == 1 and settings.keep_sentences and text[:1].isupper() and is_closed(text):
            return [CaptionEntry(text, is_sentence=True)]  # too short to be known as one on its own
        return found

    def without_weights(text: str, field: str) -> list[CaptionEntry]:
        found = CommaList(text, settings.caption_separator, settings.keep_sentences).entries
        if found and all(entry.text in known for entry in found):  # even what looks like a weight
            return [known[entry.text] for entry in found]
        if any(entry.weight != 1 for entry in entries(text)):
            raise TagloomError(f"{field} keeps its place, so it takes no weight", "Give weights under Tags.")
        return entries(text)

    tags = [entry for line in fields.tags.splitlines() for entry in entries(line.strip())]
    head = without_weights(fields.main.strip(), "The main prompt")
    return Sections(head, tags, without_weights(fields.tail.strip(), "The ending"))
