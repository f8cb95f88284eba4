"""From a prediction and its target to an error for each value."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..settings import TrainSettings
from .objectives import NoisedBatch


def errors_of(prediction: Tensor, noised: NoisedBatch, settings: TrainSettings) -> Tensor:
    if settings.loss == "huber":  # doubled, so that small errors count as they do in mse
        return 2 * functional.huber_loss(prediction, noised.target, reduction="none", delta=settings.huber_delta)
    if settings.loss == "l1":
        return functional.l1_loss(prediction, noised.target, reduction="none")
    squares = functional.mse_loss(prediction, noised.target, reduction="none")
    if settings.loss == "mse":
        return squares
    delta = _scheduled_delta(noised, settings).view(-1, 1, 1, 1)
    smooth = 2 * (torch.sqrt(squares + delta**2) - delta)
    return delta * smooth if settings.loss == "pseudo_huber" else smooth


def _scheduled_delta(noised: NoisedBatch, settings: TrainSettings) -> Tensor:
    """Khrapov et al., 2024."""
    delta = settings.huber_delta
    if settings.huber_schedule == "exponential":
        return torch.exp(math.log(delta) * noised.progress)
    if settings.huber_schedule == "snr":
        return (1 - delta) / (1 + noised.noise_ratio) ** 2 + delta
    return torch.full_like(noised.progress, delta)
