"""Asking for a plan or a diagnosis. Both need torch, so they run as jobs."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ..jobs.events import Watcher
from ..jobs.kind import JobKind
from ..jobs.running import run_job
from .job import TrainingJob
from .run import Run

_PLANNING = JobKind("a plan", "tagloom.engine.training.estimate:estimate", loads_models=True)
_DOCTOR = JobKind("the doctor", "tagloom.engine.training.doctor:diagnose", loads_models=True)


def describe_plan(job: TrainingJob, card: float | None = None, watch: Watcher | None = None) -> list[str]:
    """On a card of so many GB, or else on this machine's."""
    with tempfile.TemporaryDirectory(prefix="tagloom-", ignore_cleanup_errors=True) as folder:
        run = Run(Path(folder))
        run.write(replace(job, start=None, last_step=job.last_step - job.first_step))
        return [job.describe_length(), *run_job(_PLANNING, folder, card, watch=watch)]


def diagnose(watch: Watcher | None = None) -> list[str]:
    return run_job(_DOCTOR, watch=watch)
