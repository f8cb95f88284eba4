"""One account of a run, which the command line, the tab and the nodes all show."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from PIL import Image

from ..jobs.events import EventReader, Progress
from .run import Run

Status = Literal["training", "stopped", "failed", "finished"]
_KILLED = "It ended without saving: it was killed, or the computer went down."


@dataclass(frozen=True)
class Account:
    """It holds whatever the folder is called now, and whether or not the result still lies in it."""

    run: Run
    progress: Progress

    @classmethod
    def read(cls, run: Run) -> "Account":
        return cls(run, EventReader(run.events).read())

    @cached_property
    def last_step(self) -> int:
        return self.run.header()["last_step"]

    @cached_property
    def saved_step(self) -> int:
        """Where a resume goes on from."""
        state = self.run.latest_state()
        return state.step if state else 0

    @cached_property
    def status(self) -> Status:
        if not self.progress.ended and self.run.is_busy():
            return "training"
        if self.run.has_result() or (self.progress.status == "finished" and self.progress.step == self.last_step):
            return "finished"
        return "failed" if self.failure else "stopped"

    @property
    def failure(self) -> str:
        if self.progress.started and not self.progress.ended:
            return _KILLED
        return self.progress.message

    @property
    def result(self) -> Path | None:
        return self.run.result if self.run.has_result() else None

    @property
    def has_work(self) -> bool:
        """Whether a worker would have anything to do."""
        if not self.run.has_result():
            return True
        if self.last_step not in self.progress.resampled or not self.run.settings().samples:
            return False
        return sum(1 for step, _ in self.progress.samples if step == self.last_step) < len(
            self.run.job().sample_prompts
        )

    @cached_property
    def saves(self) -> dict[int, Path]:
        return self.run.saves()

    @cached_property
    def best_step(self) -> int | None:
        """Of the save with the lowest validation loss. The result counts even where it was moved away."""
        steps = set(self.saves)
        if self.status == "finished":
            steps.add(self.last_step)
        losses = self.progress.validation
        return min(sorted(steps & losses.keys()), key=losses.__getitem__, default=None)

    def describe(self) -> str:
        if self.status == "training":
            return f"Training now, towards step {self.last_step}."
        if self.status == "finished":
            moved = "" if self.result else " Its result was moved out of the run folder."
            return f"Finished at step {self.last_step}.{moved}"
        return f"Stopped at step {self.saved_step} of {self.last_step}. {self.failure}".strip()

    def describe_best(self) -> list[str]:
        if not self.best_step:
            return []
        return [
            f"The lowest validation loss was at step {self.best_step}: {self.saves.get(self.best_step, 'the result')}"
        ]

    def chain(self) -> list["Account"]:
        """The runs that led to this one, and then this one."""
        start = self.run.start()
        if start and Run.of(start).exists():
            return [*Account.read(Run.of(start)).chain(), self]
        return [self]

    def newest_samples(self, step: float) -> tuple[int, list[Path]]:
        """Up to that step, with their own."""
        rounds = {own: paths for own, paths in self.samples().items() if own <= step}
        return max(rounds.items(), default=(0, []))

    def samples(self) -> dict[int, list[Path]]:
        found: dict[int, list[Path]] = {}
        for step, number in sorted(self.progress.samples):
            if (path := self.run.sample_at(step, number)).exists():
                found.setdefault(step, []).append(path)
        return found


def prompt_of(sample: Path) -> str:
    with Image.open(sample) as picture:
        return picture.info.get("Description", "")


def runs_in(folder: Path) -> dict[str, Run]:
    """By name, the latest first."""
    headers = sorted(folder.glob("*/run.json"), key=lambda path: -path.stat().st_mtime)
    return {header.parent.name: Run(header.parent) for header in headers}
