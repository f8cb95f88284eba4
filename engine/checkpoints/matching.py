"""Finding a model's text encoders and VAE among the files that a host lists."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import TagloomError
from ..families.checkpoint import Checkpoint
from ..families.part import Part
from ..families.table import family_of
from ..settings import TrainSettings
from ..weights.listing import check_readable
from .assembly import with_part_file
from .finder import peek_checkpoint


def with_matching_parts(settings: TrainSettings, files: Collection[str]) -> TrainSettings:
    """For the parts that the model lacks and the settings do not name."""
    if not (files and (checkpoint := peek_checkpoint(settings.model))):
        return settings
    found: dict[str, Any] = {}
    for name, part in family_of(checkpoint).parts(checkpoint).items():
        if part.setting and name not in checkpoint.configs and not getattr(settings, part.setting):
            found[part.setting] = _matching(checkpoint, name, part, files)
    return replace(settings, **found)


def _matching(checkpoint: Checkpoint, name: str, part: Part, files: Collection[str]) -> str | None:
    """Makers give their files short names, and fine-tuners longer ones. An SD's VAE is a matter of taste."""
    if family_of(checkpoint).is_whole:
        return None
    paths = sorted(map(Path, files), key=lambda path: (len(path.name), str(path)))
    fitting = [path for path in paths if _fits(checkpoint, name, part, path)]
    if usual := [path for path in fitting if re.search(part.usual_names, path.name, re.I)]:
        return str(usual[0])
    remedy = "Download it into your folder of text encoders or of VAEs."
    if fitting:
        remedy = f"If {' or '.join(path.name for path in fitting)} is that, set {part.setting} to it."
    raise TagloomError(f"{checkpoint.name} needs the {part.title}, and none was found", remedy)


def _fits(checkpoint: Checkpoint, name: str, part: Part, path: Path) -> bool:
    try:
        completed = with_part_file(checkpoint, name, part, path)
        family_of(checkpoint).check_parts(completed)
        check_readable(completed.weights(name).values())
    except (TagloomError, OSError):
        return False
    return True
