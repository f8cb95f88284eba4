"""Putting a trained model where a host lists it."""

import filecmp
import shutil
from pathlib import Path

from ..files import numbered, publishing


def deliver(model: Path, folder: Path, name: str) -> Path:
    """Copy it under the first name that replaces nothing, unless the same file is there already."""
    paths = numbered(folder, name, model.suffix)
    target = next(path for path in paths if not path.exists() or filecmp.cmp(model, path, shallow=False))
    if not target.exists():
        with publishing(target) as scratch:
            shutil.copyfile(model, scratch)
    return target
