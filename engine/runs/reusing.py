"""Finding the run that has trained a job already, or part of it, so that no step is trained twice."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import TagloomError
from ..jobs.events import EventWriter
from ..settings import TrainSettings, schema
from ..settings.training_groups import SampleSettings
from .account import runs_in
from .job import TrainingJob
from .resuming import extend_run
from .run import Run
from .setup import create_named_run
from .upgrading import unset_by_default

_OF_SAMPLES = tuple(name for name in schema(SampleSettings) if name.startswith("sample"))
_OF_LENGTH = ("steps", "epochs", "keep_states")


def run_for(parent: Path, name: str, job: TrainingJob) -> Run:
    """Whatever it is called. It is given the job's end, unless it has passed that, and the job's samples."""
    fitting = []
    for run in runs_in(parent).values():
        with suppress(TagloomError, OSError, KeyError):  # a folder that is no run of ours
            if trains_alike(run, job) and _can_end_at(run, job):
                fitting.append(run)
    if not fitting:
        return create_named_run(parent, name, job)
    run = min(fitting, key=lambda run: (_steps_left(run, job), _distance(run, job), run.folder.name != name))
    if run.header()["last_step"] != job.last_step and _steps_left(run, job):
        if run.has_result() and (state := run.latest_state()):
            state.chain_mark.touch()  # another node may still hand it on
        extend_run(run, job.last_step)
    if _picked(run.settings(), _OF_SAMPLES) != _picked(job.settings, _OF_SAMPLES):
        _change_samples(run, job)
    return run


def trains_alike(run: Run, job: TrainingJob) -> bool:
    """Whether its steps are the job's, as far as both go."""
    stored = run.header()
    if (stored["checkpoint_digest"], run.start()) != (job.checkpoint_digest, job.start):
        return False
    settings = run.settings()
    free = [*_OF_SAMPLES, *_OF_LENGTH]
    if (settings.steps, settings.epochs) != (job.settings.steps, job.settings.epochs):  # what follows from those stays
        if settings.warmup_share:
            free.append("warmup_steps")
        if settings.preset != "none":
            free.append("save_every")
    free += [name for name in unset_by_default(stored) if getattr(job.settings, name) is None]
    if any(getattr(job.settings, name) != value for name, value in vars(settings).items() if name not in free):
        return False
    own = run.job()
    pictures = tuple(picture._replace(likeness="") for picture in job.pictures)
    if (own.captions.dataset.examples, own.pictures) != (job.captions.dataset.examples, pictures):
        return False
    recipe, other = (one.captions.recipe.to_json() for one in (own, job))
    if recipe == other:
        return True
    # Steps of an earlier revision serve where they give the same captions.
    is_alike = (recipe["seed"], recipe["steps"]) == (other["seed"], other["steps"])
    return is_alike and list(own.captions.preview()) == list(job.captions.preview())


def _can_end_at(run: Run, job: TrainingJob) -> bool:
    """A run that has gone further serves only where it has kept all that this step needs."""
    if run.header()["last_step"] <= job.last_step or _steps_left(run, job):
        return True
    is_kept = job.last_step in run.saves() and run.state_at(job.last_step).chain_mark.exists()
    same_samples = _picked(run.settings(), _OF_SAMPLES) == _picked(job.settings, _OF_SAMPLES)
    return is_kept and same_samples and run.state_at(job.last_step).folder.exists()


def _steps_left(run: Run, job: TrainingJob) -> int:
    state = run.latest_state()
    return max(job.last_step - (state.step if state else 0), 0)


def _distance(run: Run, job: TrainingJob) -> int:
    return abs(run.header()["last_step"] - job.last_step)


def _picked(settings: TrainSettings, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names}


def _change_samples(run: Run, job: TrainingJob) -> None:
    """Those of the latest step are drawn again."""
    own = run.job()
    state = run.latest_state()
    with run.lock(1):
        if run.events.exists():
            EventWriter(run.events).write("resampling", step=state.step if state else 0)
        run.write_header(replace(own, settings=replace(own.settings, **_picked(job.settings, _OF_SAMPLES))))
