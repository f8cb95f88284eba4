"""The images that the tab pages through, and those of them that the filters show."""

import posixpath
from functools import cached_property

import numpy as np

from ..engine.dataset.dataset import Dataset
from ..engine.dataset.search import TagIndex, unreadable_examples
from ..engine.settings import Setting

FILTERS = ("find", "picked", "subfolder", "problem")
_IMAGE = Setting("The image", int, 1, "", -(10**9))


class Shelf:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        # Those with broken captions come last, so that the others keep their rows.
        self.examples = [*dataset.examples, *unreadable_examples(dataset)]

    @cached_property
    def index(self) -> TagIndex:
        return TagIndex(self.examples)

    @cached_property
    def folders(self) -> list[str]:
        return sorted({posixpath.dirname(example.name) for example in self.examples} - {""})

    def matching(self, query: str, picked: list[str], folder: str) -> np.ndarray:
        found = self.index.matching(query)
        if folder in self.folders:
            found &= np.array([example.name.startswith(f"{folder}/") for example in self.examples], bool)
        for tag in picked:
            found &= self.index.with_exactly(tag)
        return found

    def row(self, number: object) -> int:
        """For the number that the page shows."""
        if not self.examples:
            self.dataset.accepted()  # names what is wrong with the files
        return min(max(_IMAGE.parse(number), 1), len(self.examples)) - 1
