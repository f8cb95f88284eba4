"""The learning rate over a run."""

import math
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from ...settings import TrainSettings

_REX_BEND = 0.9


def rate_share(settings: TrainSettings, number: int) -> float:
    """The share of the learning rate at the `number`-th step, counting from 1."""
    if number <= settings.warmup_steps or settings.schedule == "constant":
        return min(1, number / max(settings.warmup_steps, 1))
    assert settings.total_steps
    passed = max(0, number - 1 - settings.warmup_steps) / (settings.total_steps - settings.warmup_steps)
    return settings.schedule_floor + (1 - settings.schedule_floor) * _fall(settings, passed)


def _fall(settings: TrainSettings, passed: float) -> float:
    """From 1 towards 0, as `passed` goes from 0 to 1."""
    if settings.schedule == "linear":
        return 1 - passed
    if settings.schedule == "polynomial":
        return (1 - passed) ** settings.schedule_power
    if settings.schedule == "rex":  # Chen, Wolfe and Kyrillidis, 2021, with OneTrainer's bend
        return (1 - passed) / (1 - _REX_BEND * passed)
    if settings.schedule == "cosine_with_restarts":
        passed = settings.schedule_cycles * passed % 1
    if settings.schedule == "cosine_waves":
        passed *= 2 * settings.schedule_cycles
    return (1 + math.cos(math.pi * passed)) / 2


def set_rates(optimizers: Iterable[Optimizer], share: float) -> None:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group["peak_lr"] * share)
        else:
            group["lr"] = group["peak_lr"] * share
