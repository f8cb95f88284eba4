"""What is mixed into a latent at each time, what the model is asked to predict from it, and how that is undone."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from diffusers import DDIMScheduler, DDPMScheduler
from torch import Tensor

from ..errors import TagloomError
from ..models.checkpoint import Config
from ..settings import TrainSettings

Predict = Callable[[Tensor, Tensor], Tensor]  # from latents and a time


class Task(NamedTuple):
    noisy: Tensor
    time: Tensor  # as the model takes it
    target: Tensor
    weights: Tensor  # [batch], of each image's loss


class Objective(Protocol):
    def pose(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Task:
        """`levels` is uniform in 0..1, one for each image."""

    def denoise(self, predict: Predict, noise: Tensor, steps: int) -> Iterator[Tensor]:
        """The latents after each step."""


class Epsilon:
    """Predict the noise (Ho, Jain and Abbeel, 2020)."""

    def __init__(self, schedule: Config, settings: TrainSettings, device: torch.device) -> None:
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

    def denoise(self, predict: Predict, noise: Tensor, steps: int) -> Iterator[Tensor]:
        sampler, latents = DDIMScheduler(**self._schedule, clip_sample=False, timestep_spacing="trailing"), noise
        sampler.set_timesteps(steps)
        for time in sampler.timesteps:
            yield (latents := sampler.step(predict(latents, time.to(noise.device)), time, latents).prev_sample)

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


class Flow:
    """Predict the straight line from the picture to the noise (Liu, Gong and Liu, 2022; Esser et al., 2024)."""

    def __init__(self, schedule: Config, settings: TrainSettings, device: torch.device) -> None:
        self._schedule, self._settings = schedule, settings

    def pose(self, latents: Tensor, noise: Tensor, levels: Tensor) -> Task:
        settings = self._settings
        if settings.timestep_sampling != "uniform":  # logit-normal
            levels = torch.sigmoid(math.sqrt(2) * torch.erfinv(2 * levels - 1))
        shifted = _shifted(levels, settings.timestep_shift or self._schedule["training_shift"], latents)
        time = (settings.min_timestep + shifted * (settings.max_timestep - settings.min_timestep)) / 1000
        return Task(latents.lerp(noise, time.view(-1, 1, 1, 1)), time, noise - latents, torch.ones_like(time))

    def denoise(self, predict: Predict, noise: Tensor, steps: int) -> Iterator[Tensor]:
        latents, levels = noise, torch.linspace(1, 0, steps + 1, device=noise.device)
        for time, later in pairwise(_shifted(levels, self._schedule["sampling_shift"], noise)):
            yield (latents := latents + (later - time) * predict(latents, time))


def _shifted(levels: Tensor, shift: float | None, latents: Tensor) -> Tensor:
    """Without `shift`, by FLUX's rule: its logarithm grows from 0.5 at 256 patches to 1.15 at 4096."""
    shift = shift or math.exp(0.5 + 0.65 * (latents.shape[2:].numel() / 4 - 256) / 3840)
    return shift * levels / (1 + (shift - 1) * levels)


_OBJECTIVES: dict[str, Callable[..., Objective]] = {"epsilon": Epsilon, "v_prediction": Velocity, "flow": Flow}


def make_objective(schedule: Config, settings: TrainSettings, device: torch.device) -> Objective:
    if (prediction := schedule["prediction_type"]) not in _OBJECTIVES:
        raise TagloomError(f"The model predicts '{prediction}', which Tagloom does not train. Pick another model.")
    return _OBJECTIVES[prediction](schedule, settings, device)
