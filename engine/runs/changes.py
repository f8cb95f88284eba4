"""What has happened to a dataset's files since a run began."""

import os
from collections.abc import Iterator

from ..ahead import ahead
from ..dataset.formats.reading import read_dataset
from ..dataset.images.loading import file_digest
from ..dataset.survey import THREADS
from ..errors import TagloomError
from ..phrases import first_few
from ..settings import DatasetSettings
from .run import Run

_NAMED = 5


def describe_changes(run: Run) -> Iterator[str]:
    job = run.job()
    stored = run.read_sources()
    examples = job.captions.dataset.examples
    before = stored["files"] | {e.path: picture.digest for e, picture in zip(examples, job.pictures, strict=True)}
    paths = set(before)
    for settings in map(DatasetSettings.pick, stored["datasets"]):
        try:
            dataset = read_dataset(settings)
            paths |= {*dataset.files, *(example.path for example in dataset.examples if example.multiply)}
        except TagloomError as error:
            yield f"The dataset can no longer be read: {error} If it has moved, resume with data set to its place."
    kinds: dict[str, list[str]] = {}
    for path, digest in zip(sorted(paths), ahead(_digest, sorted(paths), THREADS, 4 * THREADS), strict=True):
        if digest != before.get(path) and path not in stored["skipped"]:
            if path not in before:
                kind = "added"
            elif digest:
                kind = "changed"
            else:
                kind = "removed"
            kinds.setdefault(kind, []).append(os.path.basename(path))
    for kind, names in kinds.items():
        verb = "was" if len(names) == 1 else "were"
        yield f"Since this run began, {first_few(names, _NAMED)} {verb} {kind}."
    if kinds:
        yield "It goes on with the images and captions that it began with. To use the changes, start a new run."


def _digest(path: str) -> str | None:
    try:
        return file_digest(path)
    except TagloomError:
        return None
