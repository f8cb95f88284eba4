"""What was found on this card, for this kind of run. It is remembered in the cache, so the next run starts at once."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from .... import __version__
from ...files import cache_folder, publishing
from ...randomness import text_key
from ...runs.job import TrainingJob
from ...settings import TrainSettings
from ...settings.training_groups import BucketSettings, SampleSettings, SaveSettings
from ..machine.hardware import Hardware
from ..placement.placement import Placement

# Any other setting may change what a recorded pass does, so a proof holds only for its value.
_OUTSIDE_A_PASS = {
    *("model", "steps", "epochs", "initial_lora", "learning_rate", "warmup_steps", "total_steps"),
    *chain(*(group.__dataclass_fields__ for group in (BucketSettings, SampleSettings, SaveSettings))),
}


class Trial(NamedTuple):
    gain: float = 1  # how many times as fast a pass became
    seconds: float = 0  # of the largest pass, with it
    setup_seconds: float = 0
    failure: str = ""
    idle: str = ""  # why the pass is the same with it as without

    def recalled(self) -> "Trial":
        """As it is told by a later run, which does not try again."""
        if not self.failure:
            return self
        return self._replace(failure=f"{self.failure}, in an earlier run. After tagloom doctor, it is tried again")


@dataclass
class TuningRecord:
    path: Path | None = None
    plain_seconds: float = 0  # of a pass
    step_seconds: float = 0  # with the ways that were kept
    trials: dict[str, Trial] = field(default_factory=dict)

    @classmethod
    def of(cls, job: TrainingJob, settings: TrainSettings, hardware: Hardware, placement: Placement) -> "TuningRecord":
        pixels = max(framing.width * framing.height for framing in chain(*job.plan.framings))
        facts = (
            (hardware.card, hardware.precision, hardware.team.size, versions()),
            (job.checkpoint.family, placement.blocks, settings.mode, settings.dora, settings.train_text_encoder),
            (round(2 * math.log2(pixels)), settings.batch_size, settings.accumulation, settings.fused_backward),
            (settings.rank, settings.layers, settings.layer_filter, settings.train_norms, settings.drops_out),
            (placement.images_at_once, placement.storage, placement.graphs),
            (bool(placement.checkpointed), math.ceil(4 * len(placement.swapped) / placement.blocks)),
        )
        return cls._read(_folder() / f"{text_key(repr(facts)):016x}.json")

    @classmethod
    def _read(cls, path: Path) -> "TuningRecord":
        try:
            stored = json.loads(path.read_bytes())
            trials = {name: Trial(**trial) for name, trial in stored["trials"].items()}
            return cls(path, float(stored["plain_seconds"]), float(stored["step_seconds"]), trials)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls(path)

    @classmethod
    def forget_failures(cls) -> None:
        """Of every kind of run, so that each way is tried again. A new driver may have mended it."""
        for record in map(cls._read, _folder().glob("*.json")):
            sound = {name: trial for name, trial in record.trials.items() if not trial.failure}
            if sound != record.trials:
                record.trials = sound
                record.save()

    def save(self) -> None:
        if self.path:
            trials = {name: trial._asdict() for name, trial in self.trials.items()}
            stored = {"plain_seconds": self.plain_seconds, "step_seconds": self.step_seconds, "trials": trials}
            with suppress(OSError), publishing(self.path) as scratch:
                scratch.write_text(json.dumps(stored), encoding="utf-8")


def proof_name(settings: TrainSettings, placement: Placement) -> str:
    """Under which a record holds the trial of CUDA graphs."""
    within = {name: value for name, value in asdict(settings).items() if name not in _OUTSIDE_A_PASS}
    memory = (placement.images_at_once, bool(placement.checkpointed))
    ways = (placement.attention, placement.channels_last, placement.compiled, bool(placement.int8_layers))
    return f"CUDA graphs {text_key(repr((within, memory, ways))):016x}"


def _folder() -> Path:
    return cache_folder() / "tagloom-tuning"


def versions() -> dict[str, str]:
    """Of all that decides what is fast."""
    found = {"tagloom": __version__, "torch": str(torch.__version__)}
    for package in ("diffusers", "transformers", "triton", "triton-windows"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
