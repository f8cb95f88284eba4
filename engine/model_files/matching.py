"""Finding a model's text encoders and VAE among the files that a host lists."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import TagloomError
from ..families.checkpoint import Checkpoint
from ..families.part import Part
from ..families.table import family_of
from ..settings import TrainSettings
from ..weights.listing import check_readable
from .assembly import check_part_files, with_part_file
from .finder import peek_checkpoint

Tell = Callable[[str], object]


class _Objection(NamedTuple):
    cause: str
    is_close: bool  # it has the part's design and width, so the user may have expected it to be taken


def with_matching_parts(settings: TrainSettings, files: Collection[str], tell: Tell = lambda _: None) -> TrainSettings:
    """For the parts that the model lacks and the settings do not name. It tells of files that it passes over."""
    if not (files and (checkpoint := peek_checkpoint(settings.model))):
        return settings
    family = family_of(checkpoint)
    if family.is_whole:  # an SD's VAE is a matter of taste
        return settings
    found: dict[str, Any] = {}
    for name, part in family.parts(checkpoint).items():
        if part.setting and name not in checkpoint.configs and not getattr(settings, part.setting):
            found[part.setting] = str(_matching(checkpoint, name, part, files, tell))
    return replace(settings, **found)


def _matching(checkpoint: Checkpoint, name: str, part: Part, files: Collection[str], tell: Tell) -> Path:
    """Makers give their files short names, and fine-tuners longer ones."""
    paths = sorted(map(Path, files), key=lambda path: (len(path.name), str(path)))
    objections = {path: objection for path in paths if (objection := _objection(checkpoint, name, part, path))}
    fitting = [path for path in paths if path not in objections]
    usual = [path for path in fitting if _has_usual_name(part, path)]
    unusual = [path for path in fitting if path not in usual]
    reasons = {path: objection.cause for path, objection in objections.items() if objection.is_close}
    reasons |= dict.fromkeys(unusual, f"it fits, but is not named like the {part.title}, and other networks fit too")
    if usual:
        chosen, *others = usual
        reasons |= dict.fromkeys(others, f"it fits too, but {chosen.name} comes first. To use it, set {part.setting}")
        for note in _passed_over(reasons):
            tell(note)
        return chosen
    if part.usual_names:
        reasons |= {path: objection.cause for path, objection in objections.items() if _has_usual_name(part, path)}
    remedy = "Download it into your folder of text encoders or of VAEs, in bf16, fp16 or fp8."
    if unusual:
        remedy = f"If {' or '.join(path.name for path in unusual)} is that, set {part.setting} to it."
    cause = f"{checkpoint.name} needs the {part.title}, and none was found"
    raise TagloomError(cause, " ".join([*_passed_over(reasons), remedy]))


def _has_usual_name(part: Part, path: Path) -> bool:
    return bool(re.search(part.usual_names, path.name, re.I))


def _passed_over(reasons: dict[Path, str]) -> list[str]:
    return [f"Passed over {path.name}: {reason}." for path, reason in reasons.items()]


def _objection(checkpoint: Checkpoint, name: str, part: Part, path: Path) -> _Objection | None:
    is_close = False
    try:
        completed = with_part_file(checkpoint, name, part, path)
        is_close = _has_the_width(completed)
        check_readable(completed.weights(name).values())  # first, since packed weights seem to have other sizes
        family_of(checkpoint).check_parts(completed)
        check_part_files(completed)
    except TagloomError as error:
        return _Objection(error.problem.cause, is_close)
    except OSError as error:
        return _Objection(f"cannot be read ({error.strerror})", is_close)
    return None


def _has_the_width(checkpoint: Checkpoint) -> bool:
    try:
        family_of(checkpoint).check_parts(checkpoint)
    except TagloomError:
        return False
    return True
