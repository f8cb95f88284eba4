"""A large dataset as it was last read, kept in the cache. It serves only while every file it came from is the same."""

import hashlib
import json
import os
import zlib
from contextlib import suppress
from functools import cache
from itertools import accumulate, chain, pairwise, repeat
from pathlib import Path
from typing import Any

from ...captions.caption import Caption, even
from ...errors import Problem
from ...files import cache_folder, publishing, typed_path
from ...settings import DatasetSettings
from ..dataset import Dataset, Example
from .disk import Disk, files_among
from .reader import Reader

WORTHWHILE = 200  # images
_PROBLEMS = ("errors", "warnings", "remarks")


@cache
def _code_digest() -> str:
    """Another Tagloom may read the same files differently."""
    return hashlib.sha256(b"".join(source.read_bytes() for source in reading_code())).hexdigest()


def reading_code() -> list[Path]:
    engine = Path(__file__).parents[2]
    patterns = ("*.py", "dataset/**/*.py", "captions/*.py", "settings/*.py")
    return sorted(path for pattern in patterns for path in engine.glob(pattern))


def _seal(content: bytes) -> bytes:
    """The first line of a file. It no longer fits once the code has changed, or the file is damaged."""
    return f'["{_code_digest()}", {zlib.crc32(content)}]'.encode("ascii")


class Index:
    def __init__(self, source: str) -> None:
        self._folder = cache_folder() / "index" / hashlib.sha256(os.fsencode(source)).hexdigest()[:24]

    def load(self, part: str) -> dict[str, Any]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            seal, _, content = (self._folder / f"{part}.json").read_bytes().partition(b"\n")
            if seal == _seal(content):
                return dict(json.loads(content))
        return {}

    def save(self, part: str, content: dict[str, Any]) -> None:
        data = json.dumps(content).encode("ascii")
        with suppress(OSError), publishing(self._folder / f"{part}.json") as scratch:  # it only saves time
            scratch.write_bytes(_seal(data) + b"\n" + data)

    def dataset(self, settings: DatasetSettings) -> Dataset | None:
        stored = self.load("dataset")
        looks = list(zip(*stored.get("looks", ()), strict=True))
        if stored.get("reading") != _reading(settings) or Disk().replay(looks) != stored["digest"]:
            return None
        errors, warnings, remarks = (tuple(Problem(*problem) for problem in stored[name]) for name in _PROBLEMS)
        return Dataset(_examples(stored), errors, warnings, remarks, files_among(looks))

    def keep(self, dataset: Dataset, reader: Reader) -> None:
        if len(dataset.examples) >= WORTHWHILE:
            sources = {"looks": list(zip(*reader.disk.looks, strict=True)), "digest": reader.disk.digest}
            problems = {name: getattr(dataset, name) for name in _PROBLEMS}
            self.save(
                "dataset", {"reading": _reading(reader.settings)} | sources | problems | _columns(dataset.examples)
            )
            self.save("yaml", reader.parsed)


def _reading(settings: DatasetSettings) -> list[object]:
    """What else decides how the same files are read. A list's paths may start at the working folder."""
    if typed_path(settings.data or "").is_dir():
        start = None
    else:
        start = os.getcwd()
    return [
        settings.caption_encoding,
        settings.repeats,
        settings.caption_separator,
        settings.keep_sentences,
        settings.caption_extension,
        settings.regularisation_weight,
        start,
    ]


def _columns(examples: tuple[Example, ...]) -> dict[str, Any]:
    """By field and with numbered tags, which loads several times faster than a record for each example."""
    fields = {name: list(column) for name, column in zip(Example._fields, zip(*examples, strict=True), strict=True)}
    fields |= dict(zip(Caption._fields, map(list, zip(*fields.pop("caption"), strict=True)), strict=True))
    tags = fields.pop("tags")
    weights = fields.pop("weights")
    numbers = {tag: number for number, tag in enumerate(dict.fromkeys(chain.from_iterable(tags)))}
    fields["lines"] = [[line.to_json() for line in lines] for lines in fields["lines"]]
    return {
        "fields": {
            name: column[:1] if column == column[:1] * len(column) else column for name, column in fields.items()
        },
        "vocabulary": list(numbers),
        "tags": list(map(numbers.__getitem__, chain.from_iterable(tags))),
        "counts": list(map(len, tags)),
        "weights": [0 if own == even(len(own)) else own for own in weights],
    }


def _examples(stored: dict[str, Any]) -> tuple[Example, ...]:
    counts = stored["counts"]
    columns = stored["fields"]
    columns["lines"] = [tuple(map(Caption.from_json, lines)) if lines else () for lines in columns["lines"]]
    columns["kinds"] = list(map(tuple, columns["kinds"]))
    fields = {name: column if len(column) > 1 else repeat(column[0]) for name, column in columns.items()}
    tags = tuple(map(stored["vocabulary"].__getitem__, stored["tags"]))
    fields["tags"] = [tags[start:end] for start, end in pairwise([0, *accumulate(counts)])]
    fields["weights"] = [
        tuple(own) if own else even(count) for own, count in zip(stored["weights"], counts, strict=True)
    ]
    fields["caption"] = map(Caption._make, zip(*(fields[name] for name in Caption._fields), strict=False))
    return tuple(map(Example._make, zip(*(fields[name] for name in Example._fields), strict=False)))
