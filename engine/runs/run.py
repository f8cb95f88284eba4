"""The run folder: all that front ends and the worker know of each other. docs/training.md lists its files."""

import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..captions.recipe import CaptionRecipe
from ..dataset.caption_set import CaptionSet
from ..dataset.dataset import Dataset, Example
from ..dataset.images.loading import Picture, file_digest
from ..errors import TagloomError
from ..families.checkpoint import Checkpoint
from ..families.table import family_of
from ..files import numbered, publishing
from ..jobs.kind import JobFolder
from ..settings import TrainSettings
from ..settings.presets import complete
from ..settings.published import TRAINING_COMMENT
from ..weights.header import read_header
from .job import TrainingJob
from .state import State
from .upgrading import FORMAT, upgraded_header, upgraded_sources


@dataclass(frozen=True)
class Run(JobFolder):
    @classmethod
    def of(cls, state: State) -> "Run":
        return cls(state.folder.parent.parent)

    @property
    def result(self) -> Path:
        """It is named after the folder, unless either was renamed since, or an earlier result was in the way."""
        named = self.folder / f"{self.folder.name}.safetensors"
        if named.exists() and not self._is_earlier_result(named):
            return named
        return next(filter(self._is_result, sorted(self.folder.glob("*.safetensors"))), named)

    def spare_result(self, step: int) -> Path:
        """A free name, for when the earlier result cannot be replaced."""
        paths = numbered(self.folder, self.save_at(step).stem, ".safetensors")
        return next(path for path in paths if not path.exists())

    def _is_result(self, path: Path) -> bool:
        return _final_step(path) == str(self.header()["last_step"])

    def _is_earlier_result(self, path: Path) -> bool:
        step = _final_step(path)
        return step is not None and step != str(self.header()["last_step"])

    @property
    def sources(self) -> Path:
        return self.folder / "sources.json"

    @property
    def caption_log(self) -> Path:
        return self.folder / "captions.jsonl"

    @property
    def extension_mark(self) -> Path:
        """While it exists, the result is that of an earlier, shorter run."""
        return self.folder / "extending"

    def has_result(self) -> bool:
        if self.extension_mark.exists():
            return False
        result = self.result
        return result.exists() and not self._is_earlier_result(result)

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
        """By step, with the result. Only those that are still here."""
        named = {path.stem.rpartition("-")[2]: path for path in self.folder.glob("saves/*.safetensors")}
        saves = {int(step): path for step, path in named.items() if step.isdecimal()}
        if self.has_result():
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
        start = self.header()["start"]
        return State(Path(start)) if start else None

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

    def write(self, job: TrainingJob) -> None:
        dataset = job.captions.dataset
        self.folder.mkdir(parents=True, exist_ok=True)
        # Created exclusively, so that of two starts in one folder only one goes on.
        (self.folder / "dataset.jsonl").touch(exist_ok=False)
        self.write_examples(dataset.examples, job.pictures)
        sources = {
            "datasets": list(map(asdict, dataset.sources)),
            "files": {path: file_digest(path) for path in dataset.files if os.path.isfile(path)},
            "skipped": [warning.file for warning in dataset.warnings if warning.kind == "broken_image"],
        }
        self.write_sources(sources)
        if job.start:
            job.start.chain_mark.touch()
        self.write_header(job)

    def write_examples(self, examples: Sequence[Example], pictures: Sequence[Picture]) -> None:
        with publishing(self.folder / "dataset.jsonl") as scratch, scratch.open("w", encoding="utf-8") as file:
            for example, picture in zip(examples, pictures, strict=True):
                file.write(
                    json.dumps([example.to_json(), dict(zip(Picture._fields, picture[:4], strict=False))]) + "\n"
                )

    def write_sources(self, sources: dict[str, Any]) -> None:
        with publishing(self.sources) as scratch:
            scratch.write_text(json.dumps(sources), encoding="utf-8")

    def read_sources(self) -> dict[str, Any]:
        """They only tell what has changed, so a run goes on without them."""
        try:
            stored = dict(json.loads(self.sources.read_bytes()))
        except (OSError, ValueError, TypeError):
            stored = {}
        return upgraded_sources(stored)

    def write_header(self, job: TrainingJob) -> None:
        with publishing(self.folder / "run.json") as scratch:
            scratch.write_text(json.dumps({"format": FORMAT} | job.header(), indent=2), encoding="utf-8")

    def header(self) -> dict[str, Any]:
        """run.json: the job without its dataset."""
        if not self.exists():
            raise TagloomError(f"{self.folder}: not a run folder. Give the folder that training wrote, with run.json.")
        try:
            stored = json.loads((self.folder / "run.json").read_bytes())
            if stored["format"] > FORMAT:
                raise TagloomError(f"{self.folder}: written by a newer Tagloom. Update Tagloom to open it.")
            return upgraded_header(stored)
        except (ValueError, KeyError, TypeError):
            raise TagloomError(f"{self.folder / 'run.json'}: damaged. Restore it, or start a new run.") from None

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(**self.header()["checkpoint"])

    def settings(self) -> TrainSettings:
        """Its preset's values were stored when it began. Today's do not reach it."""
        checkpoint = self.checkpoint()
        family_of(checkpoint)  # refuses an unknown one
        return complete(TrainSettings.pick(self.header()["settings"]), checkpoint.resolution, None)

    def job(self) -> TrainingJob:
        stored = self.header()
        checkpoint = self.checkpoint()
        examples, pictures = zip(*self._read_examples(stored["examples"]), strict=True)
        return TrainingJob(
            self.settings(),
            checkpoint,
            stored["checkpoint_digest"],
            CaptionSet(Dataset(examples), CaptionRecipe.from_json(stored["recipe"]).counted_by(checkpoint.tokenizer)),
            pictures,
            stored["last_step"],
            self.start(),
        )

    def _read_examples(self, count: int | None) -> list[tuple[Example, Picture]]:
        path = self.folder / "dataset.jsonl"
        try:
            with path.open("rb") as file:
                records = (json.loads(line) for line in file if line.strip())
                pairs = [(Example.from_json(example), Picture(**picture)) for example, picture in records]
        except (OSError, ValueError, TypeError, AttributeError):
            pairs = []
        if not pairs or count not in (None, len(pairs)):
            raise TagloomError(
                "cut short, damaged or gone", "Copy it again from the original, or start a new run.", path
            )
        return pairs


def _final_step(model: Path) -> str | None:
    """The step at which a run ended with this file. None for a save on the way, and for anyone else's file."""
    try:
        metadata = read_header(model).metadata
    except TagloomError:
        return None
    step = metadata.get("ss_steps")
    if metadata.get("ss_training_comment") != TRAINING_COMMENT or metadata.get("ss_max_train_steps") != step:
        return None
    return step
