"""From a mapping of settings, as the command line and the Python interface get them, to captions, checks and runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..dataset.caption_set import CaptionSet
from ..dataset.checks.check import Check
from ..dataset.resolution import with_dataset_resolution
from ..dataset.survey import Counter
from ..model_files.finder import find_checkpoint, tokenizer_of
from ..settings import TrainSettings
from .job import TrainingJob
from .run import Run
from .setup import check_unused, create_run, plan_job


def counted_captions(values: Mapping[str, Any]) -> CaptionSet:
    """With the tokenizer of `model`, if that is set."""
    tokenizer = tokenizer_of(values["model"]) if values.get("model") else None
    return CaptionSet.from_settings(values).counted_by(tokenizer)


def check_dataset(captions: CaptionSet, values: Mapping[str, Any], counter: Counter | None = None) -> Check:
    settings = with_dataset_resolution(TrainSettings.pick(values), captions.dataset)
    if settings.model and not settings.resolution:
        settings = replace(settings, resolution=find_checkpoint(settings.model).resolution)
    return Check.of(captions, settings, counter)


def new_run(folder: Path, values: Mapping[str, Any], counter: Counter | None = None) -> tuple[Run, TrainingJob]:
    settings = TrainSettings.pick(values)
    check_unused(folder)
    job = plan_job(CaptionSet.from_settings(values), settings, counter=counter)
    return create_run(folder, job), job
