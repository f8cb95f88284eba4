"""The Python interface. Each function takes the command line's settings as keyword arguments."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .engine.captions.draw import Draw
from .engine.dataset.caption_set import CaptionSet
from .engine.dataset.checks.rules import preview_warnings
from .engine.dataset.exposure import TagExposure, measure_exposure
from .engine.errors import TagloomError, suggestion
from .engine.files import typed_path
from .engine.jobs.events import Progress
from .engine.runs.account import Account
from .engine.runs.requests import check_dataset, counted_captions, new_run
from .engine.runs.resuming import MOVED_DATASETS, MOVED_MODELS, prepare_resume
from .engine.runs.run import Run
from .engine.runs.worker import Worker
from .engine.settings import SETTINGS
from .engine.settings.config import EPOCH

OnProgress = Callable[[Progress], object]


def captions(data: str | Path, *, epoch: int = 0, epochs: int = 1, **settings: Any) -> Iterator[Draw]:
    """The captions exactly as training will use them, by epoch, image and repeat."""
    return _accepted(data, settings).preview(EPOCH.parse(epoch), SETTINGS["epochs"].parse(epochs))


def exposure(data: str | Path, *, epoch: int = 0, epochs: int = 10, **settings: Any) -> list[TagExposure]:
    """How often each tag reaches the model, least seen first."""
    return measure_exposure(_accepted(data, settings), EPOCH.parse(epoch), SETTINGS["epochs"].parse(epochs)).tags


def check(data: str | Path, **settings: Any) -> dict[str, Any]:
    """What `tagloom check --json` prints."""
    values = _values(data, settings)
    return check_dataset(counted_captions(values), values).to_json()


def train(
    data: str | Path, model: str | Path, out: str | Path, *, watch: OnProgress | None = None, **settings: Any
) -> Path:
    """Returns the trained file. `watch` is called several times a second; if it raises, the run saves and stops."""
    run, _ = new_run(typed_path(out), _values(data, settings | {"model": model}))
    return resume(run.folder, watch=watch)


def resume(
    run: str | Path,
    *,
    steps: int | None = None,
    processes: int | None = None,
    watch: OnProgress | None = None,
    **moved: str | Path,
) -> Path:
    """Like `train`, from a run's last state, and to `steps` in all if that is given.

    `moved` says where `data`, `model` and their like are now.
    """
    stored = Run(typed_path(run))
    places = (*MOVED_DATASETS, *MOVED_MODELS)
    for name in moved.keys() - places:
        raise TagloomError(f"A resume cannot change '{name}'", suggestion(name, places))
    prepare_resume(stored, {"steps": SETTINGS["steps"].parse(steps), **moved})
    if processes is not None:
        processes = SETTINGS["processes"].parse(processes)
    with Worker(stored, processes) as worker:
        for progress in worker.follow():
            if watch:
                watch(progress)
    if not (result := Account(stored, progress).result):
        raise TagloomError(progress.describe(), "Resume it to go on.", stored.folder)
    return result


def _values(data: str | Path, settings: dict[str, Any]) -> dict[str, Any]:
    for name in settings.keys() - SETTINGS.keys():
        raise TagloomError(f"Unknown setting '{name}'", suggestion(name, SETTINGS))
    return {name: SETTINGS[name].parse(value) for name, value in (settings | {"data": data}).items()}


def _accepted(data: str | Path, settings: dict[str, Any]) -> CaptionSet:
    found = counted_captions(_values(data, settings)).accepted()
    for warning in preview_warnings(found):
        warnings.warn(str(warning), stacklevel=3)
    return found
