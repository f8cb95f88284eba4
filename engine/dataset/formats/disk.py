"""The folders and files of a dataset. Every look at them is noted, so that the index can tell whether any changed."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from ...errors import TagloomError
from ...files import MAX_TEXT_BYTES, read_bytes

FOLDER = -1  # in place of a file's size limit
Look = tuple[str, int]  # a path and its size limit


def spelling(name: str) -> str:
    """macOS decomposes accents in file names. A name is a key for chance, and must be the same everywhere."""
    return unicodedata.normalize("NFC", name)


def files_among(looks: Iterable[Look]) -> tuple[str, ...]:
    return tuple(path for path, limit in looks if limit != FOLDER)


class Listing:
    """What one folder holds, without hidden names."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.files: list[str] = []
        self.folders: list[str] = []
        try:
            for entry in os.scandir(folder):
                if not entry.name.startswith(".") and entry.name != "__MACOSX":
                    # A link that points at itself makes DirEntry.is_dir raise.
                    if entry.is_symlink():
                        is_folder = os.path.isdir(entry)
                    else:
                        is_folder = entry.is_dir()
                    (self.folders if is_folder else self.files).append(entry.name)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise TagloomError(f"cannot be read as a folder ({cause})", "Check the name.", folder) from None
        self.files.sort()
        self.folders.sort()

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.files:
            names[spelling(name).lower()].append(name)
        return names

    def find(self, stem: str, suffixes: tuple[str, ...]) -> list[str]:
        """Paths, in any letter case. Where case tells files apart, A.png takes A.txt and not also a.txt."""
        key = spelling(stem).lower()
        found = [name for suffix in suffixes for name in self._names.get(key + suffix, ())]
        return [os.path.join(self.folder, name) for name in [n for n in found if n.startswith(stem)] or found]


class Disk:
    def __init__(self) -> None:
        self.looks: list[Look] = []
        self._seen = hashlib.sha256()
        self._listings: dict[str, Listing | TagloomError] = {}

    @property
    def digest(self) -> str:
        """Of the content of all that was looked at. Sizes and dates can stay the same through an edit."""
        return self._seen.hexdigest()

    def _note(self, look: Look, content: bytes) -> None:
        self.looks.append(look)
        self._seen.update(b"%d:" % len(content) + content)

    def read(self, path: str, limit: int = MAX_TEXT_BYTES) -> bytes:
        try:
            data = read_bytes(path, limit)
        except TagloomError as error:
            self._note((path, limit), b"\0" + os.fsencode(str(error)))
            raise
        self._note((path, limit), data)
        return data

    def listing(self, folder: str) -> Listing:
        if folder not in self._listings:
            try:
                found = self._listings[folder] = Listing(folder)
                content = "\0".join([os.path.realpath(folder), *found.files, "/", *found.folders])
            except TagloomError as error:
                self._listings[folder] = error
                content = str(error)
            self._note((folder, FOLDER), os.fsencode(content))
        if isinstance(known := self._listings[folder], TagloomError):
            raise known
        return known

    def replay(self, looks: Iterable[Look]) -> str:
        for path, limit in looks:
            try:
                if limit == FOLDER:
                    self.listing(path)
                else:
                    self.read(path, limit)
            except TagloomError:
                pass
        return self.digest
