"""What is mixed into a latent at each time, what the model is asked to predict from it, and how that is undone."""

from typing import Any, NamedTuple, Protocol

import torch
from diffusers import DDIMScheduler, DDPMScheduler
from torch import Tensor

from ..errors import TagloomError
from ..models.checkpoint import Config
from ..settings.training import LossSettings


class Task(NamedTuple):
    noisy: Tensor
    time: Tensor  # as the model takes it
    target: Tensor
    weights: Tensor  # [batch], of each image's loss


class Objective(Protocol):
    def pose(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Task:
        """`levels` is uniform in 0..1, one for each image."""

    def sampler(self) -> Any:
        """A diffusers scheduler that turns noise into latents."""


class Epsilon:
    """Predict the noise (Ho, Jain and Abbeel, 2020)."""

    def __init__(self, schedule: Config, settings: LossSettings, device: torch.device) -> None:
        self._schedule, alphas = schedule, DDPMScheduler(**schedule).alphas_cumprod.to(device)
        self._signal, self._noise = alphas.sqrt(), (1 - alphas).sqrt()
        self._low, self._high = (time * len(alphas) // 1000 for time in (settings.min_timestep, settings.max_timestep))
        gamma = settings.min_snr_gamma
        self._weights = self._min_snr(alphas / (1 - alphas), gamma) if gamma else torch.ones_like(alphas)

    def pose(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Task:
        time = (self._low + (levels * (self._high - self._low)).long()).clamp(max=self._high - 1)
        alpha, sigma = self._signal[time].view(-1, 1, 1, 1), self._noise[time].view(-1, 1, 1, 1)
        target = self._target(latents, noise, alpha, sigma)
        return Task(alpha * latents + sigma * noise, time, target, self._weights[time])

    def sampler(self) -> Any:
        return DDIMScheduler(**self._schedule, clip_sample=False, timestep_spacing="trailing")

    def _target(self, latents: Tensor, noise: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
        return noise

    def _min_snr(self, snr: Tensor, gamma: float) -> Tensor:
        """Hang et al., 2023."""
        return (gamma / snr).clamp(max=1)


class Velocity(Epsilon):
    """Predict v (Salimans and Ho, 2022)."""

    def _target(self, latents: Tensor, noise: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
        return alpha * noise - sigma * latents

    def _min_snr(self, snr: Tensor, gamma: float) -> Tensor:
        return snr.clamp(max=gamma) / (snr + 1)


_OBJECTIVES = {"epsilon": Epsilon, "v_prediction": Velocity}


def make_objective(schedule: Config, settings: LossSettings, device: torch.device) -> Objective:
    if (prediction := schedule["prediction_type"]) not in _OBJECTIVES:
        raise TagloomError(f"The model predicts '{prediction}', which Tagloom does not train. Pick another model.")
    return _OBJECTIVES[prediction](schedule, settings, device)
