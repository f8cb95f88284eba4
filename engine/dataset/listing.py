"""Which files a dataset's folders hold."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..files import typed_path


def spelling(name: str) -> str:
    """macOS decomposes accents in file names. A name is a key for chance, and must be the same everywhere."""
    return unicodedata.normalize("NFC", name)


class Listing:
    """One folder's files."""

    def __init__(self, folder: Path, parts: tuple[str, ...], entries: list[os.DirEntry[str]]) -> None:
        self.folder, self.parts, self.entries = folder, parts, entries

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for entry in self.entries:
            names[spelling(entry.name).lower()].append(entry.name)
        return names

    def find(self, stem: str, suffixes: tuple[str, ...]) -> list[Path]:
        """In any letter case. Where case tells files apart, A.png takes A.txt and not also a.txt."""
        key = spelling(stem).lower()
        found = [name for suffix in suffixes for name in self._names.get(key + suffix, ())]
        return [self.folder / name for name in [name for name in found if name.startswith(stem)] or found]


def walk(
    folder: Path, errors: list[str], parts: tuple[str, ...] = (), above: tuple[str, ...] = ()
) -> Iterator[Listing]:
    """Each folder before those below it. Links are followed, except back into a folder above."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    except OSError as error:
        errors.append(f"{folder}: cannot be read ({error.strerror}). Check its permissions.")
        return
    files: list[os.DirEntry[str]] = []
    folders: list[os.DirEntry[str]] = []
    for entry in sorted(entries, key=lambda entry: entry.name):
        # A link that points at itself makes DirEntry.is_dir raise.
        (folders if (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()) else files).append(entry)
    yield Listing(folder, parts, files)
    for entry in folders:
        yield from walk(folder / entry.name, errors, (*parts, spelling(entry.name)), (*above, real))


def folder_stamp(folder: str) -> str:
    """Changes when a file in or below the folder is edited, added, removed or renamed."""
    digest = hashlib.sha256()
    for listing in walk(typed_path(folder), []):
        for entry in listing.entries:
            with suppress(OSError):
                status = entry.stat()
                digest.update(os.fsencode(f"{entry.path}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"))
    return digest.hexdigest()
