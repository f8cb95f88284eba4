"""The values of the settings that were left open. docs/training.md gives the presets' sources."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .optimizers import DEFAULT_OPTIMIZER
from .training import DEFAULT_INTERVAL, TrainSettings

DEFAULT_RANK = 16
_RANKS = {"none": DEFAULT_RANK, "character": 16, "style": 32}


def complete(settings: TrainSettings, resolution: int, fine_tune: Mapping[str, Any]) -> TrainSettings:
    """`fine_tune` is the family's preset for a full fine-tune. Completing twice changes nothing."""
    has_preset = settings.preset != "none"
    values: dict[str, Any] = {
        "resolution": resolution,
        "rank": DEFAULT_RANK if settings.trains_base else _RANKS[settings.preset],
        "optimizer": DEFAULT_OPTIMIZER,
        "learning_rate": settings.adapter_spec.learning_rate,
        "fused_backward": False,
        "samples": bool(settings.sample_prompts or settings.sample_every),
    }
    rank = settings.rank or values["rank"]
    values["alpha"] = rank / 2 if has_preset else rank
    if has_preset and settings.trains_base:
        values |= fine_tune
    if settings.validation_images or (has_preset and not settings.trains_base):  # there are saves to choose among
        values["save_every"] = DEFAULT_INTERVAL
    if settings.processes > 1:  # sharding takes the place of a leaner one
        values["optimizer"] = DEFAULT_OPTIMIZER
    if settings.optimizer_spec.finds_rate:
        values |= {"learning_rate": 1.0, "text_encoder_lr": None}
    if settings.learning_rate is not None:
        values["text_encoder_lr"] = None
    if settings.shard or not settings.allows_fused_backward:
        values["fused_backward"] = False
    return replace(settings, **{name: value for name, value in values.items() if getattr(settings, name) is None})


def with_samples(settings: TrainSettings) -> TrainSettings:
    """For front ends that can show pictures."""
    return replace(settings, samples=settings.samples is not False)
