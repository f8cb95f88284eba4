"""From settings to a run folder. Whatever can be refused is refused here, before any model loads."""

import sys
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ..dataset.caption_set import CaptionSet
from ..dataset.survey import Counter, survey
from ..errors import TagloomError
from ..files import numbered
from ..models.finder import find_checkpoint
from ..settings import DEFAULT_STEPS, TrainSettings
from .run import Job, Run, State

_LEARNING_RATES = {"lora": 1e-4, "full": 5e-6}
# A state holds weights of one shape on one base model.
_FIXED_IN_A_CHAIN = ("mode", "rank", "alpha", "train_text_encoder", "clip_skip", "prediction")


def plan_job(
    captions: CaptionSet, settings: TrainSettings, start: State | None = None, counter: Counter | None = None
) -> Job:
    """With `start`, `steps` and `epochs` count from that state on."""
    if missing := [name for name in ("torch", "diffusers", "transformers") if not find_spec(name)]:
        raise TagloomError(f'Training needs {missing[0]}. Run: "{sys.executable}" -m pip install {" ".join(missing)}')
    checkpoint = find_checkpoint(settings.model)
    if settings.clip_skip > checkpoint.text_layers:
        raise TagloomError(
            f"clip_skip cannot be '{settings.clip_skip}'. This model allows 1 to {checkpoint.text_layers}."
        )
    dataset, pictures = survey(captions.dataset, counter)
    settings = replace(
        settings,
        model=checkpoint.path,
        resolution=settings.resolution or checkpoint.resolution,
        alpha=settings.alpha or settings.rank,
        learning_rate=_LEARNING_RATES[settings.mode] if settings.learning_rate is None else settings.learning_rate,
    )
    digest = checkpoint.digest()
    if start:
        _check_chain(settings, digest, start)
    job = Job(settings, checkpoint, digest, replace(captions, dataset=dataset.accepted()), pictures, 0, start)
    lengths = [settings.steps] if settings.steps else []
    if settings.epochs:
        lengths.append(job.plan.steps_for(settings.epochs))
    if not (steps := min(lengths, default=DEFAULT_STEPS)):
        raise TagloomError("With these multiply values no image is drawn in so few epochs. Raise either.")
    return replace(job, last_step=(start.step if start else 0) + steps)


def _check_chain(settings: TrainSettings, digest: str, start: State) -> None:
    header = start.run.header()
    if header["checkpoint_digest"] != digest:
        raise TagloomError(f"The state was trained on {header['checkpoint']['name']}. Pick that checkpoint.")
    earlier = TrainSettings.pick(header["settings"])
    for name in _FIXED_IN_A_CHAIN:
        if (was := getattr(earlier, name)) != (now := getattr(settings, name)):
            raise TagloomError(f"The state was trained with {name} {was}, and cannot go on with {now}. Set it back.")


def check_unused(folder: Path) -> None:
    if Run(folder).exists():
        raise TagloomError(
            f'{folder}: a run is already here. Pick another name, or go on with: tagloom resume "{folder}"'
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TagloomError(f"{folder}: already exists, and nothing is overwritten. Pick a new or empty folder.")


def create_run(folder: Path, job: Job) -> Run:
    check_unused(folder)
    run = Run(folder)
    try:
        run.write(job)
    except OSError as error:
        raise TagloomError(f"{folder}: cannot be written ({error.strerror}). Pick another folder.") from None
    return run


def create_named_run(parent: Path, name: str, job: Job, reuse: bool = False) -> Run:
    """A run called `name`, or `name-2` and so on. With `reuse`, an earlier run of the very same job serves."""
    for run in map(Run, numbered(parent, name)):
        if not run.folder.exists():
            break
        with suppress(TagloomError):  # a folder that is no run of ours only takes up the name
            if reuse and run.header()["fingerprint"] == job.fingerprint:
                return run
    return create_run(run.folder, job)
