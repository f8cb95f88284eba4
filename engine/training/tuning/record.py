"""What was found on this card, for this kind of run. It is remembered in the cache, so the next run starts at once."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from .... import __version__
from ...families.checkpoint import Checkpoint
from ...files import cache_folder, publishing
from ...randomness import text_key
from ...settings import TrainSettings
from ..machine.hardware import Hardware
from ..placement.placement import Placement


class Trial(NamedTuple):
    gain: float = 1  # how many times as fast a pass became
    setup_seconds: float = 0
    failure: str = ""


@dataclass
class TuningRecord:
    path: Path | None = None
    plain_seconds: float = 0  # of a pass
    step_seconds: float = 0  # with the ways that were kept
    trials: dict[str, Trial] = field(default_factory=dict)

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, settings: TrainSettings, hardware: Hardware, placement: Placement
    ) -> "TuningRecord":
        facts = (
            (hardware.card, hardware.precision, hardware.team.size, versions()),
            (checkpoint.family, placement.blocks, settings.mode, settings.dora, settings.train_text_encoder),
            (settings.resolution, settings.batch_size, settings.accumulation, settings.fused_backward),
            (
                settings.layers,
                settings.layer_filter,
                settings.train_norms,
                settings.drops_out,
                settings.more_resolutions,
            ),
            (placement.images_at_once, placement.eight_bit, bool(placement.checkpointed), bool(placement.swapped)),
        )
        path = cache_folder() / "tagloom-tuning" / f"{text_key(repr(facts)):016x}.json"
        try:
            stored = json.loads(path.read_bytes())
            trials = {name: Trial(*trial) for name, trial in stored["trials"].items()}
            return cls(path, float(stored["plain_seconds"]), float(stored["step_seconds"]), trials)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls(path)

    def save(self) -> None:
        if self.path:
            stored = {"plain_seconds": self.plain_seconds, "step_seconds": self.step_seconds, "trials": self.trials}
            with suppress(OSError), publishing(self.path) as scratch:
                scratch.write_text(json.dumps(stored), encoding="utf-8")


def versions() -> dict[str, str]:
    """Of all that decides what is fast."""
    found = {"tagloom": __version__, "torch": str(torch.__version__)}
    for package in ("diffusers", "transformers", "triton", "triton-windows"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
