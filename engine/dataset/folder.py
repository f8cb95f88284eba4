"""Reading a folder of images with the caption files beside them. No pixels are read."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..captions.caption import Caption, parse_caption
from ..errors import Problem, blaming
from .disk import Listing, spelling
from .images import is_image
from .layers import OPTIONS, Layer
from .lists import Row, read_rows
from .reader import TEXT, YAML, Reader

_OPTION_FILES = [name for name in OPTIONS if name != "max_caption_length"]
_KOHYA_FOLDER = re.compile(r"([0-9]{1,3})_(.+)")
NO_CAPTIONS = {"global", "local", "readme", "license", *_OPTION_FILES}


@dataclass(frozen=True)
class _Inheritance:
    """What a folder hands down to those below it."""

    above: tuple[str, ...] = ()  # real paths, to end a loop of links
    layers: tuple[Layer, ...] = ()
    repeats: dict[str, float] = field(default_factory=dict)  # from a kohya folder's name; any file wins over it
    words: Caption | None = None  # likewise
    rows: dict[str, list[Row]] = field(default_factory=dict)  # from metadata files, by image


def read_folder(reader: Reader, folder: str, inherited: _Inheritance | None = None) -> None:
    inherited = inherited or _Inheritance()
    with reader.collecting(folder):
        files = reader.disk.listing(folder)
        if (real := os.path.realpath(folder)) in inherited.above or {"run.json", "dataset.jsonl"} <= set(files.files):
            return  # a link back to above, or one of our own run folders
        inherited = _inheritance(reader, files, replace(inherited, above=(*inherited.above, real)))
        shared = _shared_layers(reader, files, inherited)
        images = list(filter(is_image, files.files))
        for image in images:
            with reader.collecting(path := os.path.join(folder, image)):
                layers = reader.sidecars(files, image)
                for row in inherited.rows.get(path) or [Row(path, [])]:
                    reader.examples.append(reader.example(path, [*layers, *row.layers], shared, inherited.words))
        note_orphans(reader, files, images)
        for name in files.folders:
            read_folder(reader, os.path.join(folder, name), inherited)


def surroundings(reader: Reader, root: str, image: str) -> tuple[Listing, list[Layer], Caption | None, bool]:
    """For one image: its folder, the layers and words that it gets there, and whether a metadata file lists it."""
    inherited, folder = _Inheritance(), Path(image).parent
    for above in (path for path in [*reversed(folder.parents), folder] if path.is_relative_to(root)):
        files = reader.disk.listing(str(above))
        inherited = _inheritance(reader, files, replace(inherited, above=(*inherited.above, str(above))))
    return files, _shared_layers(reader, files, inherited), inherited.words, image in inherited.rows


def _inheritance(reader: Reader, files: Listing, inherited: _Inheritance) -> _Inheritance:
    layers = (*map(reader.yaml_layer, files.find("global", YAML)), *inherited.layers)
    repeats, words = inherited.repeats, inherited.words
    if len(inherited.above) <= 2 and (kohya := _KOHYA_FOLDER.fullmatch(spelling(os.path.basename(files.folder)))):
        repeats, words = {"multiply": float(kohya[1])}, parse_caption(kohya[2])
    rows = inherited.rows
    for path in files.find("metadata", (".jsonl", ".csv"))[:1]:
        listed: dict[str, list[Row]] = {}
        for row in read_rows(reader, path, missing=reader.remarks):
            listed.setdefault(row.image, []).append(row)
        rows = rows | listed
    return _Inheritance(inherited.above, layers, repeats, words, rows)


def _shared_layers(reader: Reader, files: Listing, inherited: _Inheritance) -> list[Layer]:
    layers = list(map(reader.yaml_layer, files.find("local", YAML)))
    for name in _OPTION_FILES:
        for path in files.find(name, (".txt",)):
            # An empty shuffle_tags.txt switches shuffling on by being there.
            text = reader.text(path).strip() or ("true" if name == "shuffle_tags" else "")
            with blaming(path):
                layers.append(Layer(None, {name: OPTIONS[name].parse(text)}))
    return [*layers, *inherited.layers, Layer(None, inherited.repeats)]


def note_orphans(reader: Reader, files: Listing, images: list[str]) -> None:
    names = {spelling(image).lower() for image in images}
    stems = names | {name.rpartition(".")[0] for name in names} | NO_CAPTIONS
    for name in files.files:
        stem, dot, suffix = spelling(name).lower().rpartition(".")
        if dot + suffix in TEXT + YAML and stem not in stems:
            remedy = "Name it like its image, or remove it."
            problem = Problem("a caption without an image", remedy, os.path.join(files.folder, name), kind="orphan")
            # a.txt.txt is what Notepad saves when Windows hides extensions.
            (reader.warnings if stem.rpartition(".")[0] in stems else reader.remarks).append(problem)
