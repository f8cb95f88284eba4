"""What a run has made so far: its curves, samples and saves."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import TagloomError
from .events import EventReader, Progress
from .run import Run


@dataclass(frozen=True)
class History:
    run: Run
    progress: Progress

    @classmethod
    def read(cls, run: Run) -> "History":
        return cls(run, EventReader(run.events).read())

    def describe(self) -> str:
        last, state = self.run.header()["last_step"], self.run.latest_state()
        if self.run.is_busy():
            return f"Training now, towards step {last}."
        if self.run.result.exists():
            return f"Finished at step {last}."
        return f"Stopped at step {state.step if state else 0} of {last}. {self.progress.message}".strip()

    def chain(self) -> list["History"]:
        """The runs that led to this one, and then this one."""
        start = self.run.start()
        return [*(History.read(start.run).chain() if start and start.run.exists() else []), self]

    def saves(self) -> dict[int, Path]:
        """By step, with the result."""
        named = {path.stem.rpartition("-")[2]: path for path in self.run.folder.glob("saves/*.safetensors")}
        saves = {int(step): path for step, path in named.items() if step.isdecimal()}
        if self.run.result.exists():
            saves[self.run.header()["last_step"]] = self.run.result
        return dict(sorted(saves.items()))

    def save_of(self, step: int) -> Path:
        if step not in (saves := self.saves()):
            raise TagloomError(f"the model of step {step} is gone", "Put it back, or train again.", self.run.folder)
        return saves[step]

    def samples(self) -> dict[int, list[Path]]:
        found: dict[int, list[Path]] = {}
        for step, number in sorted(self.progress.samples):
            if (path := self.run.sample_at(step, number)).exists():
                found.setdefault(step, []).append(path)
        return found

    def best_step(self) -> int | None:
        """Of the save with the lowest validation loss."""
        losses = self.progress.validation
        return min(losses.keys() & self.saves().keys(), key=losses.__getitem__, default=None)

    def describe_best(self) -> list[str]:
        best = self.best_step()
        return [f"The lowest validation loss was at step {best}: {self.saves()[best]}"] if best else []


def runs_in(folder: Path) -> dict[str, Run]:
    """By name, the latest first."""
    headers = sorted(folder.glob("*/run.json"), key=lambda path: -path.stat().st_mtime)
    return {header.parent.name: Run(header.parent) for header in headers}
