"""Reading a folder of images with the caption files beside them. No pixels are read."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..captions.caption import parse_caption
from ..errors import TagloomError
from ..files import read_text, typed_path
from ..settings import DatasetSettings
from .dataset import Dataset, Example
from .images import is_image
from .layers import OPTIONS, Layer, merge
from .listing import Listing, spelling, walk
from .yaml_captions import read_yaml_layer

_YAML, _TEXT = (".yaml", ".yml"), (".txt", ".caption")
_OPTION_FILES = ("multiply", "shuffle_tags")
_KOHYA_FOLDER = re.compile(r"([0-9]{1,3})_(.+)")
_COUNTER = re.compile(r"(_[0-9]+)?( \([0-9]+\))?$")


def read_dataset(settings: DatasetSettings) -> Dataset:
    if not settings.data:
        raise TagloomError("No dataset is set. Give the folder that holds your images.")
    root = typed_path(settings.data)
    if not root.is_dir():
        raise TagloomError(f"{root}: no such folder. Give the folder that holds your images.")
    reader = _Reader(settings)
    examples = sorted(example for listing in walk(root, reader.errors) for example in reader.folder(listing))
    if not examples and not reader.errors:
        raise TagloomError(f"{root}: no images here or below. Add jpg, png, webp or bmp files, or pick another folder.")
    errors, warnings = (tuple(dict.fromkeys(found)) for found in (reader.errors, reader.warnings))
    return Dataset(tuple(examples), errors, warnings, settings.skip_bad_files)


class _Reader:
    def __init__(self, settings: DatasetSettings) -> None:
        self.settings = settings
        self.errors: list[str] = []
        self.warnings: list[str] = []
        # What each folder hands down: its global layers, and a kohya folder's repeats and words.
        self._handed: dict[tuple[str, ...], tuple[list[Layer], Layer | None]] = {}

    def folder(self, files: Listing) -> Iterator[Example]:
        if files.parts and files.parts[:-1] not in self._handed:
            return  # a broken global.yaml above applies here too
        inherited, kohya = self._handed[files.parts[:-1]] if files.parts else ([], None)
        if len(files.parts) <= 1 and (repeats := _KOHYA_FOLDER.fullmatch(spelling(files.folder.name))):
            kohya = Layer(parse_caption(repeats[2]), {"multiply": float(repeats[1])})
        try:
            inherited = [*self._yaml(files.find("global", _YAML)), *inherited]
            self._handed[files.parts] = inherited, kohya
            options = [self._option(path, name) for name in _OPTION_FILES for path in files.find(name, (".txt",))]
            shared = [*self._yaml(files.find("local", _YAML)), *options, *inherited]
        except TagloomError as error:
            self.errors.append(str(error))
            return
        for entry in files.entries:
            if is_image(entry.name):
                try:
                    yield self._example(
                        "/".join((*files.parts, spelling(entry.name))), entry.path, files, shared, kohya
                    )
                except TagloomError as error:
                    self.errors.append(str(error))

    def _example(self, name: str, path: str, files: Listing, shared: list[Layer], kohya: Layer | None) -> Example:
        file_name = os.path.basename(path)
        stem = os.path.splitext(file_name)[0]
        layers = [
            Layer(caption and caption._replace(weighted=bool(caption.tags)), options)
            for caption, options in self._yaml(files.find(stem, _YAML) or files.find(file_name, _YAML))
        ]
        layers += map(self._text, files.find(stem, _TEXT) or files.find(file_name, _TEXT))
        captioned = any(layer.caption for layer in layers)
        layers += shared
        if kohya:
            layers.append(kohya._replace(caption=None) if captioned else kohya)
        if not any(layer.caption for layer in layers):
            layers.append(Layer(parse_caption(_COUNTER.sub("", spelling(stem)), self.settings.caption_separator)))
        return _blaming(path, merge, name, path, layers)

    def _yaml(self, paths: list[Path]) -> list[Layer]:
        encoding, separator = self.settings.caption_encoding, self.settings.caption_separator
        return [read_yaml_layer(path, read_text(path, encoding), separator, self.warnings) for path in paths]

    def _text(self, path: Path) -> Layer:
        text = read_text(path, self.settings.caption_encoding)
        caption = _blaming(path, parse_caption, text, self.settings.caption_separator)
        if not (caption.main or caption.tags or caption.tail):
            self.warnings.append(f"{path}: the caption is empty. Write one, unless that is meant.")
        return Layer(caption)

    def _option(self, path: Path, name: str) -> Layer:
        # An empty shuffle_tags.txt switches shuffling on by being there.
        text = read_text(path).strip() or ("true" if name == "shuffle_tags" else "")
        return Layer(options={name: _blaming(path, OPTIONS[name].parse, text)})


def _blaming(path: Path | str, action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except TagloomError as error:
        raise TagloomError(f"{path}: {error}") from None
