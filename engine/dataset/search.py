"""Finding images by their tags, names and problems."""

import os
from collections.abc import Sequence

from .checks.check import Check
from .dataset import Example

PROBLEMS = {
    "any problem": "",
    "broken images": "broken_image",
    "over the token limit": "over_limit",
    "no caption": "camera_name",
    "empty caption": "empty",
    "missing trigger": "missing_trigger",
    "another spelling": "spelling",
    "duplicates": "duplicate",
    "too small": "small_image",
}


def matching_rows(examples: Sequence[Example], check: Check | None, text: str, kind: str | None) -> list[int]:
    """Of the images with each of `text`'s parts in a tag or their name, and with a problem of `kind` if that is set."""
    rows: Sequence[int] = range(len(examples))
    if check and kind is not None:
        problems = [*check.captions.dataset.errors, *check.warnings]
        files = {problem.file for problem in problems if kind in ("", problem.kind)}
        stems = {os.path.splitext(file)[0] for file in files - {example.path for example in examples}}  # caption files
        paths = (example.path for example in examples)
        rows = [row for row, path in enumerate(paths) if path in files or {path, os.path.splitext(path)[0]} & stems]
    parts = [_plain(part).strip() for part in text.split(",") if part.strip()]
    texts = (_plain("\n".join([examples[row].name, *examples[row].caption.pieces])) if parts else "" for row in rows)
    return [row for row, found in zip(rows, texts, strict=True) if all(part in found for part in parts)]


def _plain(text: str) -> str:
    return text.casefold().replace("_", " ")
