"""The noise that an image is trained with. All of it follows from the draw's key."""

import numpy as np
import torch
from torch.nn import functional

from ...randomness import generator
from ...settings import TrainSettings


def shaped_noise(noise: np.ndarray, latents: np.ndarray, key: int, settings: TrainSettings) -> np.ndarray:
    """From white noise, [channels, height, width]."""
    if settings.noise_offset or settings.adaptive_noise_scale:  # Guttenberg, 2023
        offset = settings.noise_offset + settings.adaptive_noise_scale * np.abs(latents.mean((1, 2), keepdims=True))
        noise = noise + offset * generator(key, "offset").standard_normal((len(noise), 1, 1), np.float32)
    if iterations := settings.multires_noise_iterations:
        noise = pyramid_noise(noise, generator(key, "pyramid"), iterations, settings.multires_noise_discount)
    return noise


def pyramid_noise(noise: np.ndarray, random: np.random.Generator, iterations: int, discount: float) -> np.ndarray:
    """Whitaker, 2023: ever coarser and weaker layers, each shrunk by a random factor."""
    channels, height, width = noise.shape
    for level in range(iterations):
        shrinking = random.uniform(2, 4) ** level
        size = max(1, int(height / shrinking)), max(1, int(width / shrinking))
        coarse = torch.from_numpy(random.standard_normal((1, channels, *size), np.float32))
        noise = noise + discount**level * functional.interpolate(coarse, (height, width), mode="bilinear")[0].numpy()
        if 1 in size:
            break
    return noise / noise.std(ddof=1)
