"""What training needs from a model family. The loop sees a model only through this."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from ..settings import TrainSettings
from .checkpoint import Checkpoint, Config
from .sd.model import StableDiffusion

Conditioning = dict[str, Tensor]


class Autoencoder(Protocol):
    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, 3, height, width] in -1..1 to the latents' mean and deviation, scaled for the denoiser."""

    def decode(self, latents: Tensor, tile: int) -> Tensor:
        """Back to pixels, at most `tile` pixels a side at a time."""


class Model(Protocol):
    checkpoint: Checkpoint
    denoiser: ModelMixin
    text_encoders: Mapping[str, nn.Module]
    schedule: Config  # a diffusers scheduler config: it chooses the objective
    latent_channels: int
    latent_step: int  # pixels to a latent's side

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        """Reads no weights yet."""

    def autoencoder_digest(self) -> str:
        """Changes whenever the latents would."""

    def load_autoencoder(self, device: torch.device) -> Autoencoder: ...

    def load_denoiser(self, device: torch.device, dtype: torch.dtype) -> None:
        """Fill it with frozen weights."""

    def load_text_encoders(self, device: torch.device, dtype: torch.dtype) -> None: ...

    def blocks(self) -> list[nn.Module]:
        """The denoiser's repeated parts, each of which can be checkpointed or compiled."""

    def fuse_projections(self) -> None:
        """Merge layers that read the same input. After it the denoiser can be adapted, but not exported."""

    def encode_text(self, tokens: Tensor) -> Conditioning: ...

    def predict(self, noisy: Tensor, time: Tensor, conditioning: Conditioning, geometry: Tensor) -> Tensor:
        """`geometry` is [batch, 6]: the image's height and width, the crop's top and left, the bucket's size."""

    def lora_targets(self, text: bool, convolutions: bool = False) -> dict[str, tuple[nn.Module, str]]:
        """For each name in a LoRA file, the network and path of its layer. Names share a fused layer, in its order."""

    def metadata(self, lora: bool) -> dict[str, str]:
        """What tells hosts which family a file belongs to."""

    def export(self, path: Path, text: bool, metadata: dict[str, str]) -> None:
        """Write a checkpoint that the hosts load, with the current denoiser and, if `text`, text encoders."""


FAMILIES: dict[str, type[Model]] = {"sd15": StableDiffusion, "sd2": StableDiffusion, "sdxl": StableDiffusion}


def open_model(checkpoint: Checkpoint, settings: TrainSettings) -> Model:
    return FAMILIES[checkpoint.family](checkpoint, settings)
