"""The learning rate over a run."""

import math
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from ...settings import TrainSettings


def rate_share(settings: TrainSettings, number: int) -> float:
    """The share of the learning rate at the `number`-th step, counting from 1."""
    if number <= settings.warmup_steps or settings.schedule == "constant":
        return min(1, number / max(settings.warmup_steps, 1))
    assert settings.total_steps
    passed = max(0, number - 1 - settings.warmup_steps) / (settings.total_steps - settings.warmup_steps)
    return 1 - passed if settings.schedule == "linear" else (1 + math.cos(math.pi * passed)) / 2


def set_rates(optimizers: Iterable[Optimizer], share: float) -> None:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group["peak_lr"] * share)
        else:
            group["lr"] = group["peak_lr"] * share
