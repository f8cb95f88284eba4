"""Planning an epoch of a million images, from a synthetic index, against a budget of ten seconds and 2 GB."""

import random
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import psutil
from synthetic import tag_lists

from tagloom.engine.captions.caption import Caption, even
from tagloom.engine.captions.recipe import CaptionRecipe
from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.dataset.dataset import Dataset, Example
from tagloom.engine.dataset.images.loading import Picture
from tagloom.engine.dataset.plan import Plan
from tagloom.engine.settings import TrainSettings


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    count, chance, lists = 10_000 if options.tiny else 1_000_000, random.Random(0), tag_lists(1000)
    examples = tuple(
        Example(f"{n:07d}.png", f"/data/{n:07d}.png", Caption("a photo", (*tags,), even(len(tags))))
        for n, tags in enumerate(chance.choices(lists, k=count))
    )
    pictures = [
        Picture(chance.randrange(600, 3000, 8), chance.randrange(600, 3000, 8), f"{n:032x}") for n in range(count)
    ]
    start, captions = (
        time.perf_counter(),
        CaptionSet(Dataset(examples), CaptionRecipe.from_settings({"shuffle_tags": True})),
    )
    batches = list(Plan.of(captions, pictures, TrainSettings(resolution=1024, batch_size=32)).epoch(0))
    assert sum(len(batch.rows) for batch in batches) == count
    yield f"Every batch of an epoch of {count} images", "s", time.perf_counter() - start, 10
    captions.draft(batches[0])
    yield (
        "Peak memory with the index and the first batch's captions",
        "GB",
        _peak_bytes() / 1e9,
        2,
        {"seconds": time.perf_counter() - start},
    )


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
