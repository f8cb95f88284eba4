"""What is mixed into a latent at each time, and what the model is asked to predict from it."""

from typing import Protocol

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from ..errors import TagloomError
from ..models.checkpoint import Config


class Objective(Protocol):
    def pose(self, latents: Tensor, noise: Tensor, levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy latents, the model's time input and the target. `levels` is uniform in 0..1, one for each image."""


class Epsilon:
    """Predict the noise (Ho, Jain and Abbeel, 2020)."""

    def __init__(self, schedule: Config, device: torch.device) -> None:
        alphas = DDPMScheduler(**schedule).alphas_cumprod.to(device)
        self._signal, self._noise = alphas.sqrt(), (1 - alphas).sqrt()

    def pose(self, latents: Tensor, noise: Tensor, levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        time = (levels * len(self._signal)).long().clamp(max=len(self._signal) - 1)
        alpha, sigma = self._signal[time].view(-1, 1, 1, 1), self._noise[time].view(-1, 1, 1, 1)
        return alpha * latents + sigma * noise, time, self._target(latents, noise, alpha, sigma)

    def _target(self, latents: Tensor, noise: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
        return noise


class Velocity(Epsilon):
    """Predict v (Salimans and Ho, 2022)."""

    def _target(self, latents: Tensor, noise: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
        return alpha * noise - sigma * latents


_OBJECTIVES = {"epsilon": Epsilon, "v_prediction": Velocity}


def make_objective(schedule: Config, device: torch.device) -> Objective:
    if (prediction := schedule["prediction_type"]) not in _OBJECTIVES:
        raise TagloomError(f"The model predicts '{prediction}', which Tagloom does not train. Pick another model.")
    return _OBJECTIVES[prediction](schedule, device)
