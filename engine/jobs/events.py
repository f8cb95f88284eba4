"""events.jsonl: a job appends, and any number of readers fold it into a `Progress`."""

import json
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

Watcher = Callable[[str, int, int], object]  # what is going on, and how many of how many are done
ENDINGS = ("finished", "stopped", "failed")
_COUNT_INTERVAL = 0.2


class EventWriter:
    def __init__(self, path: Path, only_failures: bool = False) -> None:
        self._path = path
        self._counted = 0.0
        self._only_failures = only_failures
        if path.exists() and not only_failures:  # a killed worker may have left half a line
            with path.open("rb+") as file:
                file.truncate(file.read().rfind(b"\n") + 1)

    def write(self, event: str, **details: Any) -> None:
        if self._only_failures and event != "failed":
            return
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, "time": round(time.time(), 3), **details}) + "\n")

    def note(self, text: str) -> None:
        self.write("note", text=text)

    def count(self, phase: str, done: int = 0, total: int = 0, **details: Any) -> None:
        """Progress within a phase. Updates that follow too fast to be read are left out."""
        is_due = time.monotonic() - self._counted > _COUNT_INTERVAL
        if is_due or done in (0, total):
            self._counted = time.monotonic()
            self.write("progress", phase=phase, done=done, total=total, **details)


@dataclass
class Progress:
    status: str = "running"  # or one of ENDINGS
    phase: str = "Starting"
    done: int = 0
    total: int = 0
    epoch: int | None = None
    seconds_per_step: float | None = None
    started: bool = False  # a worker has taken it up
    step: int = 0  # where it ended
    message: str = ""  # why it failed
    notes: list[str] = field(default_factory=list)
    answers: deque[Any] = field(default_factory=deque)  # that the starter has not taken yet
    # Only training has these.
    losses: list[tuple[int, float]] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)  # by step
    samples: set[tuple[int, int]] = field(default_factory=set)  # steps and prompts' numbers
    resampled: set[int] = field(default_factory=set)  # steps whose samples were asked for anew

    @property
    def ended(self) -> bool:
        return self.status in ENDINGS

    @property
    def loss(self) -> float | None:
        """The mean of the latest steps: a single step's loss mostly shows its timestep."""
        latest = [loss for _, loss in self.losses[-50:]]
        return sum(latest) / len(latest) if latest else None

    def describe(self) -> str:
        if self.ended:
            if self.status == "failed":
                return self.message
            return f"{self.status.capitalize()} at step {self.step}."
        parts = [f"{self.phase} {self.done} / {self.total}" if self.total else f"{self.phase}…"]
        if self.seconds_per_step and self.loss is not None:
            left = tqdm.format_interval((self.total - self.done) * self.seconds_per_step)
            parts += [
                f"epoch {self.epoch}",
                f"loss {self.loss:.4f}",
                f"{self.seconds_per_step:.2f} s/step",
                f"{left} left",
            ]
        return ", ".join(parts)

    def fold(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "started":
            self.restart()
            self.started = True
        elif kind == "progress":
            self.phase = event["phase"]
            self.done = event["done"]
            self.total = event["total"]
            self.epoch = event.get("epoch")
            self.seconds_per_step = event.get("seconds_per_step")
        elif kind == "losses":
            while self.losses and self.losses[-1][0] >= event["first_step"]:  # trained again after a resume
                self.losses.pop()
            numbered = enumerate(event["values"], event["first_step"])
            self.losses += [(step, loss) for step, loss in numbered if loss is not None]
        elif kind == "validation":
            self.validation[event["step"]] = event["loss"]
        elif kind == "sample":
            self.samples.add((event["step"], event["number"]))
        elif kind == "resampling":
            self.samples -= {sample for sample in self.samples if sample[0] >= event["step"]}
            self.resampled.add(event["step"])
        elif kind == "answer":
            self.answers.append(event["value"])
        elif kind == "note":
            self.notes.append(event["text"])
        elif kind in ENDINGS and not self.ended:  # of several processes, the first to fail knows why
            self.status = kind
            self.step = event.get("step", 0)
            self.message = event.get("message", "")

    def restart(self) -> None:
        kept = Progress(losses=self.losses, validation=self.validation, samples=self.samples, resampled=self.resampled)
        vars(self).update(vars(kept))


class EventReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.progress = Progress()

    def read(self) -> Progress:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        self._offset += len(line)
                        with suppress(ValueError):  # a power cut can leave a line of zeros
                            self.progress.fold(json.loads(line))
                    else:
                        break
        return self.progress
