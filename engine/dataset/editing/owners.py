"""Which image a caption file belongs to."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ..formats.disk import spelling
from ..formats.reader import YAML
from ..formats.side_files import is_side_folder
from ..images.loading import is_image

Image = os.DirEntry[str]
_FOLDER_FILES = {stem + suffix for stem in ("global", "local") for suffix in YAML}


class Owners:
    """It looks at each folder once."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[str, Image]] = {}

    def of(self, stem: str) -> Image | None:
        """`a.png`, for the path `a` or `a.png`."""
        folder, separator, name = stem.rpartition(os.sep)
        if separator:
            return self._by_name(folder + separator).get(spelling(name).lower())
        return None

    def split(self, caption: str) -> tuple[Image | None, str]:
        """Its image, and its ending, which caption_extension can make anything, such as _tags.txt."""
        stem, dot, suffix = caption.rpartition(".")
        if image := self.of(stem):
            return image, dot + suffix
        if is_folder_file(os.path.basename(caption)):  # any of the folder's images stands for it
            return next(iter(self.images_in(folder_of(caption))), None), dot + suffix
        for end in range(len(caption) - 1, len(folder_of(caption)), -1):
            if image := self.of(caption[:end]):
                return image, caption[end:]
        return None, os.path.splitext(caption)[1]

    def images_in(self, folder: str) -> list[Image]:
        return list(dict.fromkeys(self._by_name(os.path.join(folder, "")).values()))

    def _by_name(self, folder: str) -> dict[str, Image]:
        if folder not in self._folders:
            images = self._folders[folder] = {}
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
                for entry in entries:
                    # The first test only saves time.
                    if not entry.name.endswith(".txt") and is_image(entry.name) and entry.is_file():
                        name = spelling(entry.name).lower()
                        images[name] = entry
                        images.setdefault(name.rpartition(".")[0], entry)
        return self._folders[folder]


def is_folder_file(name: str) -> bool:
    return name.lower() in _FOLDER_FILES


def folder_of(path: str) -> str:
    """With its last separator. Several times as fast as os.path.dirname."""
    return path.rpartition(os.sep)[0] + os.sep


def folders_in(root: str) -> Iterator[str]:
    for folder, below, _ in os.walk(root):
        below[:] = [name for name in below if not name.startswith(".") and not is_side_folder(name)]
        yield folder


def outside(root: str, folder: str) -> str | None:
    """Where a link takes this folder out of the dataset, its real path."""
    real = os.path.realpath(folder)
    is_inside = os.path.join(real, "").startswith(os.path.join(os.path.realpath(root), ""))
    return None if is_inside else real
