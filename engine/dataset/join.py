"""Making one dataset of two."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from .dataset import Dataset, Example


def joined(first: Dataset, second: Dataset) -> Dataset:
    """The second's images are named after its folder too, since an image's name keys its chances."""
    folder = "images"
    if second.sources:
        folder = os.path.basename(str(second.sources[0].data))
    taken = {example.name for example in first.examples}
    added = list(second.examples)
    while True:
        added = [example._replace(name=f"{folder}/{example.name}") for example in added]
        if taken.isdisjoint(example.name for example in added):
            break
    lists = {n: getattr(first, n) + getattr(second, n) for n in ("errors", "warnings", "remarks", "files", "sources")}
    return replace(first, examples=tuple(sorted([*first.examples, *added], key=lambda e: e.name)), **lists)


def regularised(dataset: Dataset, others: Dataset, weight: float) -> Dataset:
    """`others` may lie inside the dataset's folder: they are then no longer part of the dataset itself."""
    paths = {example.path for example in others.examples}
    own = tuple(example for example in dataset.examples if example.path not in paths)
    marked = tuple(
        example._replace(caption=example.caption._replace(regularises=True), loss_scale=example.loss_scale * weight)
        for example in others.examples
    )
    both = joined(replace(dataset, examples=own), replace(others, examples=marked))
    return replace(both, examples=tuple(balanced(list(both.examples))))


def balanced(examples: list[Example]) -> list[Example]:
    """As in kohya, regularisation images are drawn as often in all as the others are."""
    others, regular = (sum(e.multiply for e in examples if e.caption.regularises == kind) for kind in (False, True))
    scale = others / regular if others and regular else 1
    return [e._replace(multiply=round(e.multiply * scale, 9)) if e.caption.regularises else e for e in examples]


def with_even_folders(dataset: Dataset) -> Dataset:
    """Each folder is drawn as often as the largest. Regularisation images follow the new total."""
    totals = draws_by_folder(dataset.examples)
    most = max(totals.values(), default=0)
    examples = []
    for example in dataset.examples:
        if example.multiply and not example.caption.regularises:
            scale = most / totals[posixpath.dirname(example.name)]
            example = example._replace(multiply=round(example.multiply * scale, 9))
        examples.append(example)
    return replace(dataset, examples=tuple(balanced(examples)))


def draws_by_folder(examples: Iterable[Example]) -> dict[str, float]:
    """In an epoch, without regularisation images."""
    totals: dict[str, float] = defaultdict(float)
    for example in examples:
        if not example.caption.regularises:
            totals[posixpath.dirname(example.name)] += example.multiply
    return totals
