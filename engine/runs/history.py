"""What a run has made so far: its curves, its samples and its best save."""

from dataclasses import dataclass
from pathlib import Path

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
        if self.run.is_finished():
            return f"Finished at step {last}."
        return f"Stopped at step {state.step if state else 0} of {last}. {self.progress.message}".strip()

    def chain(self) -> list["History"]:
        """The runs that led to this one, and then this one."""
        start = self.run.start()
        return [*(History.read(start.run).chain() if start and start.run.exists() else []), self]

    def samples(self) -> dict[int, list[Path]]:
        found: dict[int, list[Path]] = {}
        for step, number in sorted(self.progress.samples):
            if (path := self.run.sample_at(step, number)).exists():
                found.setdefault(step, []).append(path)
        return found

    def best_step(self) -> int | None:
        """Of the save with the lowest validation loss."""
        losses = self.progress.validation
        return min(losses.keys() & self.run.saves().keys(), key=losses.__getitem__, default=None)

    def describe_best(self) -> list[str]:
        best = self.best_step()
        return [f"The lowest validation loss was at step {best}: {self.run.saves()[best]}"] if best else []


def runs_in(folder: Path) -> dict[str, Run]:
    """By name, the latest first."""
    headers = sorted(folder.glob("*/run.json"), key=lambda path: -path.stat().st_mtime)
    return {header.parent.name: Run(header.parent) for header in headers}
