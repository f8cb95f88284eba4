"""Opening every image once before training, so that all broken ones are named together."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..ahead import ahead
from ..errors import Problem, TagloomError
from .dataset import Dataset, Example
from .formats.index import WORTHWHILE, Index
from .images.loading import Picture, file_digest, look_at, mask_file, upright_size

Counter = Callable[[int, int], object]  # done, total
Memory = dict[str, Picture | Problem]
THREADS = min(8, os.cpu_count() or 1)


def survey(
    dataset: Dataset, counter: Counter | None = None, masks: bool = False, memory: Memory | None = None
) -> tuple[Dataset, tuple[Picture, ...]]:
    """The dataset with its broken images among its errors, and the picture of each example that remains.

    `memory` is filled with what was found, and what it holds is not looked at again.
    """
    used = [example for example in dataset.examples if example.multiply] or dataset.examples
    examples = []
    pictures = []
    errors = list(dataset.errors)
    index = Index("\0".join(str(source.data) for source in dataset.sources))
    seen = {} if memory is None else memory
    remembered = bool(seen)
    known = {} if remembered else index.load("pictures")
    inspected = ahead(lambda e: seen.get(e.path) or _inspect(known, masks, e), used, THREADS, 4 * THREADS)
    for done, (example, found) in enumerate(zip(used, inspected, strict=True), 1):
        seen[example.path] = found
        if isinstance(found, Problem):
            errors.append(found._replace(kind="broken_image"))
        else:
            examples.append(example)
            pictures.append(found)
        if counter:
            counter(done, len(used))
    if len(pictures) >= WORTHWHILE and not remembered:
        index.save("pictures", {p.digest: (p.width, p.height, p.likeness) for p in pictures})
    return replace(dataset, examples=tuple(examples), errors=tuple(dict.fromkeys(errors))), tuple(pictures)


def _inspect(known: dict[str, list[Any]], masks: bool, example: Example) -> Picture | Problem:
    """Content that decoded before is not decoded again."""
    try:
        digest = file_digest(example.path)
        width, height, likeness = known.get(digest) or look_at(example.path)
        picture = Picture(width, height, digest, likeness=likeness)
        if not (mask := masks and mask_file(example.path)):
            return picture
        width, height = upright_size(mask)
        if abs(width * picture.height / (height * picture.width) - 1) > 0.02:
            raise TagloomError("this mask has another shape than its image", "Save it at the image's size.", mask)
        return picture._replace(mask=file_digest(mask))
    except TagloomError as error:
        return error.problem
