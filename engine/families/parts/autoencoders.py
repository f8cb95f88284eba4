"""diffusers' VAEs as training uses them."""

from typing import Any

import torch
from diffusers import AutoencoderKL
from torch import Tensor


class Vae:
    def __init__(self, network: AutoencoderKL) -> None:
        self.network = network
        self._shift = network.config.shift_factor or 0

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.network.encode(pixels).latent_dist
        scale = self.network.config.scaling_factor
        return (latents.mean - self._shift) * scale, latents.std * scale

    def decode(self, latents: Tensor, tile: int) -> Tensor:
        self.network.enable_tiling()
        self.network.tile_sample_min_size = tile
        self.network.tile_latent_min_size = tile // 8
        return self.network.decode(latents / self.network.config.scaling_factor + self._shift).sample


class VideoVae:
    """Qwen-Image's VAE, which takes a picture as a film of one frame."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._mean = torch.tensor(network.config.latents_mean, device=network.device).view(-1, 1, 1)
        self._spread = torch.tensor(network.config.latents_std, device=network.device).view(-1, 1, 1)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents = self._network.encode(pixels[:, :, None]).latent_dist
        return (latents.mean[:, :, 0] - self._mean) / self._spread, latents.std[:, :, 0] / self._spread

    def decode(self, latents: Tensor, tile: int) -> Tensor:
        self._network.enable_tiling(tile, tile, tile // 32 * 24, tile // 32 * 24)
        return self._network.decode((latents * self._spread + self._mean)[:, :, None]).sample[:, :, 0]
