"""Reading a folder of images with the caption files beside them. No pixels are read."""

import os
import re
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ...captions.caption import Caption, parse_caption
from ...errors import Problem, blaming
from ..images.loading import is_image
from .disk import Listing, spelling
from .layers import OPTIONS, Layer
from .lists import Row, read_caption_table, read_rows
from .reader import YAML, Reader
from .side_files import OPTION_FILES, is_side_folder, note_unread

_KOHYA_FOLDER = re.compile(r"([0-9]{1,3})_(.+)")


@dataclass(frozen=True)
class _Inheritance:
    """What a folder hands down to those below it."""

    depth: int = 0  # the dataset's own folder has 1
    layers: tuple[Layer, ...] = ()
    repeats: dict[str, float] = field(default_factory=dict)  # from a kohya folder's name; any file wins over it
    words: Caption | None = None  # likewise
    rows: dict[str, list[Row]] = field(default_factory=dict)  # from metadata files, by image


def read_folder(reader: Reader, root: str) -> None:
    """Each folder is read once. Links wait until the end, so that a folder keeps its own name where it can."""
    waiting = deque([(root, _Inheritance())])
    first_paths: dict[str, str] = {}  # by real path
    while waiting:
        folder, inherited = waiting.popleft()
        with reader.collecting(folder):
            files = reader.disk.listing(folder)
            real = os.path.realpath(folder)
            if first_paths.setdefault(real, folder) != folder:
                cause = f"a link to {first_paths[real]}, which is read once"
                reader.remarks.append(Problem(cause, "To train it more often, use multiply.txt.", folder, kind="link"))
                continue
            if {"run.json", "dataset.jsonl"} <= set(files.files):  # one of our own run folders
                continue
            inherited = _read_images(reader, files, inherited)
            below = [name for name in files.folders if not is_side_folder(name)]
            links = {name for name in below if os.path.realpath(os.path.join(real, name)) != os.path.join(real, name)}
            waiting.extendleft((os.path.join(folder, name), inherited) for name in reversed(below) if name not in links)
            waiting.extend((os.path.join(folder, name), inherited) for name in below if name in links)


def _read_images(reader: Reader, files: Listing, inherited: _Inheritance) -> _Inheritance:
    inherited = _inheritance(reader, files, inherited)
    shared = _shared_layers(reader, files, inherited)
    images = list(filter(is_image, files.files))
    for image in images:
        path = os.path.join(files.folder, image)
        with reader.collecting(path):
            layers = reader.sidecars(files, image)
            for row in inherited.rows.get(path) or [Row(path, [])]:
                reader.examples.append(reader.example(path, [*layers, *row.layers], shared, inherited.words))
    note_unread(reader, files, images)
    repeats = next((layer.options for layer in shared if "multiply" in layer.options), None)
    if images and repeats is inherited.repeats and not inherited.repeats["multiply"]:
        cause = "a folder's name that starts with 0_ or 00_ means no repeats, so these images are left out"
        reader.warnings.append(
            Problem(cause, "To train them, start the name with 1_.", files.folder, kind="no_repeats")
        )
    return inherited


class Surroundings(NamedTuple):
    """What the images of one folder get."""

    files: Listing
    layers: list[Layer]
    words: Caption | None
    listed: Container[str]  # the images that a metadata file describes


def surroundings(reader: Reader, root: str, folder: str) -> Surroundings:
    inherited = _Inheritance()
    for above in (path for path in [*reversed(Path(folder).parents), Path(folder)] if path.is_relative_to(root)):
        files = reader.disk.listing(str(above))
        inherited = _inheritance(reader, files, inherited)
    return Surroundings(files, _shared_layers(reader, files, inherited), inherited.words, inherited.rows)


def _inheritance(reader: Reader, files: Listing, above: _Inheritance) -> _Inheritance:
    layers = (*map(reader.yaml_layer, files.find("global", YAML)), *above.layers)
    rows = [row for path in files.find("captions", (".json",))[:1] for row in read_caption_table(reader, path)]
    for path in files.find("metadata", (".jsonl", ".csv"))[:1]:
        described = read_rows(reader, path, missing=reader.remarks)
        named = {row.image for row in described}
        rows = [*described, *(row for row in rows if row.image not in named)]
    listed: dict[str, list[Row]] = {}
    for row in rows:
        listed.setdefault(row.image, []).append(row)
    all_listed = above.rows | listed if listed else above.rows
    inherited = replace(above, depth=above.depth + 1, layers=layers, rows=all_listed)
    kohya = _KOHYA_FOLDER.fullmatch(spelling(os.path.basename(files.folder)))
    if kohya and inherited.depth <= 2:
        return replace(inherited, repeats={"multiply": float(kohya[1])}, words=parse_caption(kohya[2]))
    return inherited


def _shared_layers(reader: Reader, files: Listing, inherited: _Inheritance) -> list[Layer]:
    layers = list(map(reader.yaml_layer, files.find("local", YAML)))
    for name in OPTION_FILES:
        for path in files.find(name, (".txt",)):
            # An empty shuffle_tags.txt switches shuffling on by being there.
            text = reader.text(path).strip()
            if not text and name == "shuffle_tags":
                text = "true"
            with blaming(path):
                layers.append(Layer(None, {name: OPTIONS[name].parse(text)}))
    return [*layers, *inherited.layers, Layer(None, inherited.repeats)]
