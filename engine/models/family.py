"""What training needs from a model family. The loop sees a model only through this."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Protocol

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from ..captions.draw import Draw
from ..settings import TrainSettings
from .checkpoint import Checkpoint, Config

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
    schedule: Config  # its prediction_type chooses the objective, which reads the rest
    latent_channels: int
    latent_step: int  # pixels to a latent's side
    text_window: int  # rows of tokens that a GPU encodes at once
    takes_cfg: bool  # whether its samples are drawn with classifier-free guidance
    lora_format: str  # kohya or peft

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        """Reads no weights yet."""

    def autoencoder_digest(self) -> str:
        """Changes whenever the latents would."""

    def load_autoencoder(self, device: torch.device) -> Autoencoder: ...

    def load_denoiser(self, device: torch.device, dtype: torch.dtype, eight_bit: bool = False) -> None:
        """Fill it with frozen weights. A family whose weights fit any card may ignore `eight_bit`."""

    def load_text_encoders(self, device: torch.device, dtype: torch.dtype) -> None: ...

    def blocks(self) -> list[nn.Module]:
        """The denoiser's repeated parts, each of which can be checkpointed or compiled."""

    def fuse_projections(self) -> None:
        """Merge layers that read the same input. After it the denoiser can be adapted, but not exported."""

    def tokenize(self, draws: Iterable[Draw], ids: Tensor) -> Tensor:
        """[batch, rows, token], for `encode_text`. `ids` are the draws in the checkpoint's tokenizer, in chunks."""

    def encode_text(self, tokens: Tensor) -> Conditioning:
        """With the entry `guidance`, the model is distilled: samples set that in place of CFG."""

    def predict(self, noisy: Tensor, time: Tensor, conditioning: Conditioning, geometry: Tensor) -> Tensor:
        """`geometry` is [batch, 6]: the image's height and width, the crop's top and left, the bucket's size."""

    def lora_targets(self, text: bool, convolutions: bool = False) -> dict[str, tuple[nn.Module, str]]:
        """For each name in a LoRA file, the network and path of its layer. Names share a fused layer, in its order."""

    def renamed_lora(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A LoRA file's tensors under the names of `lora_targets`, whichever trainer wrote it."""

    def metadata(self, lora: bool) -> dict[str, str]:
        """What tells hosts which family a file belongs to."""

    def export(self, path: Path, trained: dict[str, dict[str, Tensor]], metadata: dict[str, str]) -> None:
        """Write a file that the hosts load. `trained` holds the weights of "denoiser" and of any text encoder."""


# Imported only when needed, since a newer family may need newer libraries.
FAMILIES = {
    **dict.fromkeys(("sd15", "sd2", "sdxl"), (".sd.model", "StableDiffusion")),
    "flux": (".flow.flux", "Flux"),
    "anima": (".flow.anima", "Anima"),
}


def family_class(family: str) -> type[Model]:
    module, name = FAMILIES[family]
    return getattr(import_module(module, __package__), name)


def open_model(checkpoint: Checkpoint, settings: TrainSettings) -> Model:
    return family_class(checkpoint.family)(checkpoint, settings)
