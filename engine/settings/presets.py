"""The values of the settings that were left open. docs/training.md gives the presets' sources."""

from dataclasses import replace
from typing import Any

from .training import DEFAULT_INTERVAL, TrainSettings

PLAIN: dict[str, Any] = {"rank": 16, "optimizer": "adamw", "fused_backward": False}
_PLAIN_RATES = {"lora": 1e-4, "full": 5e-6}
_LORAS = {"character": {"rank": 16}, "style": {"rank": 32}}
_FINE_TUNES: dict[str, dict[str, Any]] = {
    "sd15": {"learning_rate": 1e-6, "text_encoder_lr": 5e-7},
    "sd2": {"learning_rate": 1e-6, "text_encoder_lr": 3e-7},
    "sdxl": {"learning_rate": 4e-7, "optimizer": "adafactor", "fused_backward": True},
    "flux": {"learning_rate": 5e-6, "optimizer": "adafactor", "fused_backward": True},
    "anima": {"learning_rate": 5e-6, "optimizer": "adafactor", "fused_backward": True},
}


def complete(settings: TrainSettings, family: str, resolution: int) -> TrainSettings:
    """`family` and `resolution` are the checkpoint's. Completing twice changes nothing."""
    chooses_among_saves = settings.preset != "none" and settings.mode == "lora"
    values: dict[str, Any] = PLAIN | {"resolution": resolution, "learning_rate": _PLAIN_RATES[settings.mode]}
    if settings.preset != "none":
        values |= _FINE_TUNES[family] if settings.mode == "full" else _LORAS[settings.preset]
    if settings.processes > 1:  # sharding takes the place of these
        values |= {"optimizer": "adamw"}
    if settings.optimizer == "prodigy":
        values |= {"learning_rate": 1.0, "text_encoder_lr": None}
    if settings.learning_rate is not None:
        values["text_encoder_lr"] = None
    values |= {
        "alpha": (settings.rank or values["rank"]) / (1 if settings.preset == "none" else 2),
        "fused_backward": values["fused_backward"] and settings.allows_fused_backward and not settings.shard,
        "samples": bool(settings.sample_prompts or settings.sample_every),
        "save_every": DEFAULT_INTERVAL if settings.validation_images or chooses_among_saves else None,
    }
    return replace(settings, **{name: value for name, value in values.items() if getattr(settings, name) is None})


def with_samples(settings: TrainSettings) -> TrainSettings:
    """For front ends that can show pictures."""
    return replace(settings, samples=settings.samples is not False)
