"""Opening every image once before training, so that all broken ones are named together."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..errors import TagloomError
from .dataset import Dataset, Example
from .images import Picture, inspect_picture

Counter = Callable[[int, int], object]  # done, total
THREADS = min(8, os.cpu_count() or 1)


def survey(dataset: Dataset, counter: Counter | None = None) -> tuple[Dataset, tuple[Picture, ...]]:
    """The dataset with its broken images among its errors, and the picture of each example that remains."""
    used = [example for example in dataset.examples if example.multiply] or dataset.examples
    examples, pictures, errors = [], [], list(dataset.errors)
    pool = ThreadPoolExecutor(THREADS)
    try:
        for done, (example, found) in enumerate(zip(used, pool.map(_inspect, used), strict=True), 1):
            if isinstance(found, str):
                errors.append(found)
            else:
                examples.append(example)
                pictures.append(found)
            if counter:
                counter(done, len(used))
    finally:
        pool.shutdown(cancel_futures=True)
    return replace(dataset, examples=tuple(examples), errors=tuple(errors)), tuple(pictures)


def _inspect(example: Example) -> Picture | str:
    try:
        return inspect_picture(example.path)
    except TagloomError as error:
        return str(error)
