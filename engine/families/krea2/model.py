"""Krea 2 behind the family protocol."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...settings import TrainSettings
from ...weights.places import Place
from ..checkpoint import Checkpoint
from ..flow.qwen_model import END, START, QwenFlowModel, Reading
from ..flow.shifts import growing_shift
from ..flow.spec import too_old_for
from ..model import Conditioning
from ..parts.autoencoders import VideoVae
from ..parts.layers import Compiler
from ..parts.positions import as_latents, as_patches, patch_positions
from .blocks import GATED, KEY_AND_VALUE, QUERY_AND_GATE, krea2_block, krea2_forward, text_block
from .keys import krea2_place

try:
    from diffusers import AutoencoderKLQwenImage, Krea2Transformer2DModel
except ImportError:
    raise too_old_for("Krea 2") from None

_SYSTEM = (
    "system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:"
)


class Krea2(QwenFlowModel):
    vae_class = AutoencoderKLQwenImage
    text_window = 8  # each caption's states take 31 MB
    reading = Reading(
        layers=tuple(range(2, 36, 3)), hidden=(START, _SYSTEM, END, "\n", START, "user\n"), before=(), theta=5e6
    )

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self.checkpoint = checkpoint
        self.exported = {"transformer": ""}
        shift = partial(growing_shift, most_patches=6400)
        self.schedule = {"prediction_type": "flow", "training_shift": shift, "sampling_shift": shift}
        with torch.device("meta"):
            self.denoiser = Krea2Transformer2DModel.from_config(checkpoint.configs["transformer"])
        self.denoiser.forward = partial(krea2_forward, self.denoiser)
        self.text_encoders = {"text_encoder": self.new_encoder()}

    def place(self, part: str, name: str) -> Place:
        if part == "transformer":
            return krea2_place(name)
        return super().place(part, name)

    def blocks(self) -> list[nn.Module]:
        fusion = self.denoiser.text_fusion
        return [*fusion.layerwise_blocks, *fusion.refiner_blocks, *self.denoiser.transformer_blocks]

    def block_forward(self, block: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        """The text's blocks are few, and are not worth compilations of their own."""
        if block in self.denoiser.transformer_blocks:
            return partial(compiler(krea2_block), block)
        return partial(text_block, block)

    def is_usual_layer(self, path: str) -> bool:
        return path.startswith("transformer_blocks.")

    def shared_inputs(self) -> Iterator[tuple[str, Sequence[str]]]:
        for number in range(len(self.denoiser.transformer_blocks)):
            yield f"transformer_blocks.{number}.attn", QUERY_AND_GATE
            yield f"transformer_blocks.{number}.attn", KEY_AND_VALUE
            yield f"transformer_blocks.{number}.ff", GATED

    def load_autoencoder(self, device: torch.device) -> VideoVae:
        return VideoVae(self.loaded_vae(device))

    def predict(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        positions = functional.pad(patch_positions(noisy), (0, 0, conditioning["states"].shape[1], 0))
        return as_latents(self.denoiser(as_patches(noisy), positions, time, conditioning), noisy)
