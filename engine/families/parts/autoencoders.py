"""diffusers' VAEs as training uses them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from diffusers import AutoencoderKL
from torch import Tensor
from torch.nn import functional

from ...errors import TagloomError
from ...weights.listing import Weights
from ...weights.reading import read_weights


class Vae:
    def __init__(self, network: AutoencoderKL) -> None:
        self.network = network
        self._shift = network.config.shift_factor or 0

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.network.encode(pixels).latent_dist
        scale = self.network.config.scaling_factor
        return (latents.mean - self._shift) * scale, latents.std * scale

    def decode(self, latents: Tensor, tile: int) -> Tensor:
        return _decode_in_tiles(self.network, latents / self.network.config.scaling_factor + self._shift, tile)


class NormedVae:
    """FLUX.2's, whose latents have a mean and a spread for each channel and each place in a patch of 2 by 2."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._mean = network.bn.running_mean.view(-1, 1, 1)
        self._spread = (network.bn.running_var + network.config.batch_norm_eps).sqrt().view(-1, 1, 1)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents = self._network.encode(pixels).latent_dist
        mean, deviation = (functional.pixel_unshuffle(values, 2) for values in (latents.mean, latents.std))
        scaled = (mean - self._mean) / self._spread
        return functional.pixel_shuffle(scaled, 2), functional.pixel_shuffle(deviation / self._spread, 2)

    def decode(self, latents: Tensor, tile: int) -> Tensor:
        patches = functional.pixel_unshuffle(latents, 2) * self._spread + self._mean
        return _decode_in_tiles(self._network, functional.pixel_shuffle(patches, 2), tile)


def _decode_in_tiles(network: Any, latents: Tensor, tile: int) -> Tensor:
    network.enable_tiling()
    network.tile_sample_min_size = tile
    network.tile_latent_min_size = tile // 8
    return network.decode(latents).sample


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


def read_wan_vae(weights: Weights, expected: Mapping[str, Tensor], source: str) -> Iterator[tuple[str, Tensor]]:
    """Qwen-Image's VAE under its original names, which are Wan's."""
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    converted = convert_wan_vae_to_diffusers(read_weights(weights))
    if lacking := expected.keys() - converted.keys():
        raise TagloomError(f"lacks {min(lacking)}", "Set vae_file to Qwen-Image's VAE.", source)
    return ((name, converted[name]) for name in expected)
