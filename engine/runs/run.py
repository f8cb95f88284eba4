"""The run folder: all that front ends and the worker know of each other. docs/training.md lists its files."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..captions.recipe import Recipe
from ..dataset.buckets import Framing
from ..dataset.caption_set import CaptionSet
from ..dataset.check import Check
from ..dataset.dataset import Dataset, Example
from ..dataset.images import Picture
from ..dataset.plan import Plan
from ..errors import TagloomError
from ..files import publishing
from ..models.checkpoint import Checkpoint
from ..settings import TrainSettings

FORMAT = 1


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


@dataclass(frozen=True)
class Job:
    """What a run trains, with every default resolved. The captions are a copy, so later edits do not reach it."""

    settings: TrainSettings
    checkpoint: Checkpoint
    checkpoint_digest: str
    captions: CaptionSet
    pictures: tuple[Picture, ...]
    last_step: int
    start: State | None = None  # another run's state that this one continues

    @cached_property
    def check(self) -> Check:
        resolution = self.settings.resolution or self.checkpoint.resolution
        return Check(self.captions, self.pictures, resolution, self.settings.batch_size)

    @property
    def resolution(self) -> int:
        return self.check.resolution

    @property
    def framings(self) -> list[Framing]:
        return self.check.framings

    @property
    def plan(self) -> Plan:
        return self.check.plan

    @cached_property
    def fingerprint(self) -> str:
        """Equal for jobs that train the same thing."""
        digest = hashlib.sha256(json.dumps(self.header()).encode())
        for line in self.dataset_lines():
            digest.update(line.encode())
        return digest.hexdigest()[:16]

    def header(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "settings": asdict(self.settings),
            "recipe": self.captions.recipe.to_json(),
            "last_step": self.last_step,
            "start": self.start and str(self.start.folder),
            "checkpoint_digest": self.checkpoint_digest,
            "checkpoint": asdict(self.checkpoint),
        }

    def dataset_lines(self) -> Iterator[str]:
        for example, picture in zip(self.captions.dataset.examples, self.pictures, strict=True):
            yield json.dumps([example.to_json(), picture._asdict()]) + "\n"


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def result(self) -> Path:
        return self.folder / f"{self.folder.name}.safetensors"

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

    def state_at(self, step: int) -> State:
        return State(self.folder / "states" / f"step-{step:06d}")

    def states(self) -> list[State]:
        """Oldest first."""
        folders = (path for path in self.folder.glob("states/step-*") if path.name.removeprefix("step-").isdecimal())
        return sorted(map(State, folders), key=lambda state: state.step)

    def latest_state(self) -> State | None:
        """Where training goes on from: this run's last state, else the one that it continues."""
        start = self.header()["start"]
        return [start and State(Path(start)), *self.states()][-1]

    def lock(self, timeout: float) -> AbstractContextManager[object]:
        """Held by the worker for as long as it lives. The system lets go of it when the worker dies."""
        try:
            return FileLock(self.folder / "lock").acquire(timeout)
        except Timeout:
            raise TagloomError(f"{self.folder}: this run is being trained right now. Stop it first.") from None

    def write(self, job: Job) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        # Created exclusively, so that of two starts in one folder only one goes on.
        with (self.folder / "dataset.jsonl").open("x", encoding="utf-8") as file:
            file.writelines(job.dataset_lines())
        with publishing(self.folder / "run.json") as scratch:
            scratch.write_text(json.dumps(job.header() | {"fingerprint": job.fingerprint}, indent=2), encoding="utf-8")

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

    def job(self) -> Job:
        stored = self.header()
        with (self.folder / "dataset.jsonl").open(encoding="utf-8") as file:
            pairs = [(Example.from_json(example), Picture(**picture)) for example, picture in map(json.loads, file)]
        examples, pictures = zip(*pairs, strict=True)
        return Job(
            TrainSettings.pick(stored["settings"]),
            Checkpoint(**stored["checkpoint"]),
            stored["checkpoint_digest"],
            CaptionSet(Dataset(examples), Recipe.from_json(stored["recipe"])),
            pictures,
            stored["last_step"],
            stored["start"] and State(Path(stored["start"])),
        )
