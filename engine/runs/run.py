"""The run folder: all that front ends and the worker know of each other. docs/training.md lists its files."""

import json
import os
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..captions.recipe import Recipe
from ..dataset.caption_set import CaptionSet
from ..dataset.dataset import Dataset, Example
from ..dataset.images import Picture, file_digest
from ..errors import TagloomError
from ..files import publishing
from ..models.checkpoint import Checkpoint
from ..settings import TrainSettings
from ..settings.presets import complete
from .job import Job

FORMAT = 2  # 1 lacks later settings, sources.json and split states, and opens as it is


@dataclass(frozen=True)
class State:
    """A handle to a saved state. Its folder appears whole and never changes."""

    folder: Path

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix("step-"))

    @property
    def run(self) -> "Run":
        return Run(self.folder.parent.parent)

    @property
    def chain_mark(self) -> Path:
        """It exists once another run continues this state, which is then never pruned."""
        return self.folder.with_name(f"{self.folder.name}-continued")


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def result(self) -> Path:
        return self.folder / f"{self.folder.name}.safetensors"

    @property
    def sources(self) -> Path:
        return self.folder / "sources.json"

    @property
    def events(self) -> Path:
        return self.folder / "events.jsonl"

    @property
    def caption_log(self) -> Path:
        return self.folder / "captions.jsonl"

    @property
    def log(self) -> Path:
        return self.folder / "worker.log"

    @property
    def stop_request(self) -> Path:
        return self.folder / "stop"

    def exists(self) -> bool:
        return (self.folder / "run.json").is_file()

    def save_at(self, step: int) -> Path:
        return self.folder / "saves" / f"{self.folder.name}-{step:06d}.safetensors"

    def sample_at(self, step: int, number: int) -> Path:
        return self.folder / "samples" / f"step-{step:06d}-{number + 1:02d}.png"

    def state_at(self, step: int) -> State:
        return State(self.folder / "states" / f"step-{step:06d}")

    def states(self) -> list[State]:
        """Oldest first."""
        folders = (path for path in self.folder.glob("states/step-*") if path.name.removeprefix("step-").isdecimal())
        return sorted(map(State, folders), key=lambda state: state.step)

    def saves(self) -> dict[int, Path]:
        """By step, with the result."""
        named = {path.stem.rpartition("-")[2]: path for path in self.folder.glob("saves/*.safetensors")}
        saves = {int(step): path for step, path in named.items() if step.isdecimal()}
        if self.result.exists():
            saves[self.header()["last_step"]] = self.result
        return dict(sorted(saves.items()))

    def save_of(self, step: int) -> Path:
        if step not in (saves := self.saves()):
            raise TagloomError(f"the model of step {step} is gone", "Put it back, or train again.", self.folder)
        return saves[step]

    def latest_state(self) -> State | None:
        """Where training goes on from: this run's last state, else the one that it continues."""
        return [self.start(), *self.states()][-1]

    def start(self) -> State | None:
        return State(Path(start)) if (start := self.header()["start"]) else None

    def lock(self, timeout: float) -> AbstractContextManager[object]:
        """Held by the worker for as long as it lives. The system lets go of it when the worker dies."""
        try:
            return FileLock(self.folder / "lock").acquire(timeout)
        except Timeout:
            raise TagloomError(f"{self.folder}: this run is being trained right now. Stop it first.") from None

    def is_busy(self) -> bool:
        try:
            with self.lock(0):
                return False
        except TagloomError:
            return True

    def write(self, job: Job) -> None:
        dataset = job.captions.dataset
        self.folder.mkdir(parents=True, exist_ok=True)
        # Created exclusively, so that of two starts in one folder only one goes on.
        with (self.folder / "dataset.jsonl").open("x", encoding="utf-8") as file:
            for example, picture in zip(dataset.examples, job.pictures, strict=True):
                file.write(json.dumps([example.to_json(), picture._asdict()]) + "\n")
            file.flush()
            os.fsync(file.fileno())
        sources = {
            "datasets": list(map(asdict, dataset.sources)),
            "files": {path: file_digest(path) for path in dataset.files if os.path.isfile(path)},
            "skipped": [warning.file for warning in dataset.warnings if warning.kind == "broken_image"],
        }
        with publishing(self.sources) as scratch:
            scratch.write_text(json.dumps(sources), encoding="utf-8")
        if job.start:
            job.start.chain_mark.touch()
        self.write_header(job)

    def write_header(self, job: Job) -> None:
        with publishing(self.folder / "run.json") as scratch:
            scratch.write_text(json.dumps({"format": FORMAT} | job.header(), indent=2), encoding="utf-8")

    def header(self) -> dict[str, Any]:
        """run.json: the job without its dataset."""
        if not self.exists():
            raise TagloomError(f"{self.folder}: not a run folder. Give the folder that training wrote, with run.json.")
        try:
            stored = json.loads((self.folder / "run.json").read_bytes())
            newer = stored["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise TagloomError(f"{self.folder / 'run.json'}: damaged. Restore it, or start a new run.") from None
        if newer:
            raise TagloomError(f"{self.folder}: written by a newer Tagloom. Update Tagloom to open it.")
        return stored

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(**self.header()["checkpoint"])

    def settings(self) -> TrainSettings:
        checkpoint = self.checkpoint()
        return complete(TrainSettings.pick(self.header()["settings"]), checkpoint.family, checkpoint.resolution)

    def holds(self, job: Job) -> bool:
        """Whether this is a run of that very job."""
        stored, settings = self.header(), job.settings
        if stored["format"] == 1:  # it could draw no samples, and is not trained again for their sake
            settings = replace(settings, samples=False)
        same = (stored["last_step"], stored["checkpoint_digest"], self.start(), self.settings())
        if same != (job.last_step, job.checkpoint_digest, job.start, settings):
            return False
        own, other = ((j.captions.dataset.examples, j.pictures, j.captions.recipe) for j in (self.job(), job))
        return own == other

    def job(self) -> Job:
        stored = self.header()
        with (self.folder / "dataset.jsonl").open(encoding="utf-8") as file:
            pairs = [(Example.from_json(example), Picture(**picture)) for example, picture in map(json.loads, file)]
        examples, pictures = zip(*pairs, strict=True)
        return Job(
            self.settings(),
            checkpoint := self.checkpoint(),
            stored["checkpoint_digest"],
            CaptionSet(Dataset(examples), Recipe.from_json(stored["recipe"])).counted_by(checkpoint.tokenizer),
            pictures,
            stored["last_step"],
            self.start(),
        )
