"""Writing each image's tags as they come, as one step that can be undone."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache

from ..dataset.editing.caption_files import Sidecars
from ..dataset.editing.text_file import Change
from ..dataset.editing.undo import GrowingStep
from ..dataset.formats.disk import spelling
from ..dataset.formats.reader import YAML
from ..errors import TagloomError


class CaptionWriter:
    def __init__(self, every: Sequence[Sidecars]) -> None:
        self.tagged = 0
        self.named_apart: list[str] = []  # captions named like same.jpg.txt, since same.webp would read same.txt too
        self._step_in = cache(GrowingStep)
        self._stems = Counter(_stem(files.image) for files in every)
        self._readers = Counter(path for files in every for path in files.paths)

    def write(self, files: Sidecars, changes: list[Change]) -> None:
        if not changes:
            return
        if shared := [change.path for change in changes if self._readers[change.path] > 1]:
            raise TagloomError(f"shares {os.path.basename(shared[0])} with another image", "Rename one of the images.")
        _check_unchanged(files)
        has_namesake = self._stems[_stem(files.image)] > 1
        if has_namesake:
            changes = [_named_apart(files.image, change) for change in changes]
        self._step_in(files.root).add(f"tagging {self.tagged + 1} images", changes)
        self.tagged += 1
        if has_namesake:
            self.named_apart += [os.path.basename(change.path) for change in changes if change.old is None]


def _stem(image: str) -> str:
    return spelling(os.path.splitext(image)[0]).lower()


def _named_apart(image: str, change: Change) -> Change:
    if change.old is not None or change.path.startswith(f"{image}."):
        return change
    return change._replace(path=image + change.path[len(os.path.splitext(image)[0]) :])


def _check_unchanged(files: Sidecars) -> None:
    """The journal checks the files that change. This is for the image, and for a caption under another ending."""
    if not os.path.exists(files.image):
        raise TagloomError("renamed or removed meanwhile", "Tag again.")
    for stem in (os.path.splitext(files.image)[0], files.image):
        for suffix in (*files.reader.settings.caption_suffixes, *YAML):
            if os.path.exists(stem + suffix) and not files.around.files.find(os.path.basename(stem), (suffix,)):
                raise TagloomError("it got a caption meanwhile, which is kept")
