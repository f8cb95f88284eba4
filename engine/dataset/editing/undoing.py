"""What undoing a record would write. Images and folders may have been renamed or removed since it was made."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ...errors import TagloomError
from ..formats.disk import spelling
from ..formats.reader import TEXT, YAML
from .owners import Image, Owners, folder_of, folders_in, is_folder_file, outside
from .records import RecordedFile, is_found, read_files
from .text_file import Change
from .writing import PADDING, content

# What a record that lay in a dataset may touch, beside the ending that the user names.
_CAPTIONS = (*TEXT, *YAML, ".tag", ".tags", ".wd", ".wd14", ".cap", ".captions", ".text", ".prompt")
_REPEATS = re.compile(r"(?<=[\\/])\d+_(?=.*[\\/])")  # in the name of a kohya folder
_OR_REMOVE = "or remove this record to reach the steps before it"

Group = list[RecordedFile]  # named alike, such as the a.txt that a step turned into a.yaml
Places = dict[str, Group]  # by their stem: the path of their files, without the endings


class UndoPlan(NamedTuple):
    changes: list[Change]  # from what is there now, in the order of writing
    gone: list[str]  # captions whose images are no longer there


def plan_undo(root: str, record: Path, suffixes: Sequence[str]) -> UndoPlan:
    """Nothing is written, and whatever stands in the way is raised here."""
    groups: Places = defaultdict(list)
    start = os.path.join(root, "")
    for file in _captions_of(record, suffixes):
        groups[start + file.name.removesuffix(file.ending).replace("/", os.sep)].append(file)
    search = _Search(root, record)
    places: Places = {}
    for find in (search.as_it_was, search.renamed, search.without_its_image):
        for stem, group in list(groups.items()):
            place = find(stem, group, places)
            if place and place not in places:
                places[place] = groups.pop(stem)
    if is_found(record):
        search.refuse_renamed(groups, places)
    gone = [group[0].name for group in groups.values()]
    if gone and not places:
        cause = f"this record would change {gone[0]}, which is the caption of no image here"
        raise TagloomError(cause, f"Put the image and its caption back under their names, {_OR_REMOVE}.", record)
    changes = [search.change(stem, file) for stem, group in places.items() for file in group]
    return UndoPlan([change for change in reversed(changes) if change.old != change.new], gone)


def _captions_of(record: Path, suffixes: Sequence[str]) -> list[RecordedFile]:
    if not is_found(record):
        return read_files(record)
    files = []
    for file in read_files(record):
        lengths = [len(suffix) for suffix in (*_CAPTIONS, *suffixes) if file.name.lower().endswith(suffix)]
        if not lengths:
            remedy = f"If your captions end like that, set caption_extension, {_OR_REMOVE}."
            raise TagloomError(f"this record would change {file.name}, which is no caption", remedy, record)
        files.append(RecordedFile(file.name, file.old, file.new, file.name[-max(lengths) :]))
    return files


class _Search:
    """Three ways to find a group's place, the surest first. Each gives a stem or None."""

    def __init__(self, root: str, record: Path) -> None:
        self._root = root
        self._record = record
        self._owners = Owners()
        self._content = cache(content)
        self._outside = cache(partial(outside, root))

    def as_it_was(self, stem: str, group: Group, _: Places) -> str | None:
        self._check_link(stem, group[0])
        if _is_for_folder(group):
            return stem if self._is_there(stem, group) else None
        if image := self._owners.of(stem):
            status = image.stat()
            if group[0].image_size is None or _mark(group) == (status.st_size, status.st_mtime_ns):
                return stem
        return None

    def renamed(self, stem: str, group: Group, taken: Places) -> str | None:
        places = [place for place in self._other_stems(stem, group) if place not in taken and self._holds(place, group)]
        if stem in places:
            return stem
        places = _alike(stem, places) or places
        if len(places) > 1:
            first, second = (place + group[0].ending for place in places[:2])
            cause = f"renamed, and it may now be {first} or {second}"
            raise TagloomError(cause, "Give it back its name, then undo again.", stem + group[0].ending)
        return next(iter(places), None)

    def without_its_image(self, stem: str, group: Group, _: Places) -> str | None:
        """That was retouched, or renamed alone. No caption is made anew here: it could go to another image."""
        if is_found(self._record):
            return None
        if self._owners.of(stem):
            return stem if self._is_there(stem, group) else None
        return stem if self._holds(stem, group) else None

    def refuse_renamed(self, lost: Places, taken: Places) -> None:
        """A found record says nothing of its images, and the same text does not prove that it is the same caption."""
        texts = {file.new: file for group in lost.values() for file in group if file.new}
        endings = {file.ending for file in texts.values()}
        images = []
        if texts:
            images = [image for folder in self._folders for image in self._owners.images_in(folder)]
        for path in (stem + ending for stem in _stems(images) if stem not in taken for ending in endings):
            if not os.path.islink(path) and (file := texts.get(self._content(path) or b"")):
                cause = f"this record would change {file.name}, which may now be {path}"
                raise TagloomError(cause, f"Give it and its image back their names, {_OR_REMOVE}.", self._record)

    def change(self, stem: str, file: RecordedFile) -> Change:
        self._check_link(stem, file)
        path = stem + file.ending
        now = self._content(path)
        if now and not _is_old_or_new(now, file):  # a power cut can leave a file empty
            raise TagloomError("changed since, and undoing would lose that", "Move it away, then undo again.", path)
        return Change(path, now, file.old)

    def _check_link(self, stem: str, file: RecordedFile) -> None:
        if self._outside(folder_of(stem)) not in (None, file.link):
            cause = f"this record would change {file.name} through a link that leaves the dataset"
            raise TagloomError(cause, f"Put the folder itself in the link's place, {_OR_REMOVE}.", self._record)

    def _is_there(self, stem: str, group: Group) -> bool:
        return any(self._content(stem + file.ending) is not None for file in group)

    def _holds(self, stem: str, group: Group) -> bool:
        """Some of its files are there, and are as the step found or left them."""
        there = [(now, file) for file in group if (now := self._content(stem + file.ending)) is not None]
        return bool(there) and all(_is_old_or_new(now, file) for now, file in there)

    def _other_stems(self, stem: str, group: Group) -> list[str]:
        name = os.path.basename(stem)
        same_mark = self._images.get(_mark(group), [])
        if _is_for_folder(group):
            by_image = list(dict.fromkeys(folder_of(image.path) + name for image in same_mark))
            return by_image or _alike(stem, [os.path.join(folder, name) for folder in self._folders])
        same_name = self._images.get(spelling(name).lower(), [])
        if group[0].image_size is None:  # the same name and text alone prove nothing
            return _alike(stem, _stems(same_name))
        same_name = [image for image in same_name if image.stat().st_size == group[0].image_size]
        return _stems([image for image in same_name if image in same_mark] or [*same_mark, *same_name])

    @cached_property
    def _folders(self) -> list[str]:
        return list(folders_in(self._root))

    @cached_property
    def _images(self) -> dict[object, list[Image]]:
        """By the names that their captions may have, and by their marks."""
        images: dict[object, list[Image]] = defaultdict(list)
        for folder in self._folders:
            for image in self._owners.images_in(folder):
                status = image.stat()
                name = spelling(image.name).lower()
                for key in (name, name.rpartition(".")[0], (status.st_size, status.st_mtime_ns)):
                    images[key].append(image)
        return images


def _mark(group: Group) -> tuple[int | None, int | None]:
    """Renaming an image changes neither."""
    return group[0].image_size, group[0].image_time


def _stems(images: Iterable[Image]) -> list[str]:
    return list(dict.fromkeys(stem for image in images for stem in (image.path.rpartition(".")[0], image.path)))


def _alike(stem: str, places: list[str]) -> list[str]:
    """Those that differ only in a folder's repeats, as 5_cat/a does from 10_cat/a."""
    return [place for place in places if _REPEATS.sub("", place) == _REPEATS.sub("", stem)]


def _is_for_folder(group: Group) -> bool:
    return all(is_folder_file(file.name.rpartition("/")[2]) for file in group)


def _is_old_or_new(now: bytes, file: RecordedFile) -> bool:
    """A kill can leave a file padded."""
    return now == file.new or now.rstrip(PADDING) in ((data or b"").rstrip(PADDING) for data in (file.old, file.new))
