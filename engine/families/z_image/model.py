"""Z-Image behind the family protocol."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...settings import TrainSettings
from ...weights.places import Place
from ..checkpoint import Checkpoint
from ..flow.qwen_model import QwenFlowModel, Reading
from ..flow.spec import too_old_for
from ..model import Conditioning
from ..parts.autoencoders import Vae
from ..parts.layers import QKV, Compiler
from ..parts.positions import as_latents, as_patches, patch_positions
from .blocks import GATED, z_image_block, z_image_forward
from .keys import z_image_place

try:
    from diffusers import AutoencoderKL, ZImageTransformer2DModel
except ImportError:
    raise too_old_for("Z-Image") from None


class ZImage(QwenFlowModel):
    vae_class = AutoencoderKL
    reading = Reading(layers=(35,))

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self.checkpoint = checkpoint
        self.exported = {"transformer": ""}
        self.schedule = {"prediction_type": "flow", "training_shift": 3.0, "sampling_shift": 3.0}
        with torch.device("meta"):
            self.denoiser = ZImageTransformer2DModel.from_config(checkpoint.configs["transformer"])
        self.denoiser.forward = partial(z_image_forward, self.denoiser)
        self.text_encoders = {"text_encoder": self.new_encoder()}

    def place(self, part: str, name: str) -> Place:
        if part == "transformer":
            return z_image_place(name, self.denoiser.config.dim)
        return super().place(part, name)

    def blocks(self) -> list[nn.Module]:
        return [*self.denoiser.context_refiner, *self.denoiser.noise_refiner, *self.denoiser.layers]

    def block_forward(self, block: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        """The refiners are few, and are not worth compilations of their own."""
        if block in self.denoiser.layers:
            return partial(compiler(z_image_block), block)
        return partial(z_image_block, block)

    def is_usual_layer(self, path: str) -> bool:
        return path.startswith("layers.") and "adaLN" not in path

    def shared_inputs(self) -> Iterator[tuple[str, Sequence[str]]]:
        for number in range(len(self.denoiser.layers)):
            yield f"layers.{number}.attention", QKV
            yield f"layers.{number}.feed_forward", GATED

    def load_autoencoder(self, device: torch.device) -> Vae:
        return Vae(self.loaded_vae(device))

    def predict(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        """Its time and its prediction run the other way, and its patches have the channel as the inner of the two."""
        patches = as_patches(noisy).unflatten(-1, (-1, 4)).mT.flatten(2)
        predicted = self.denoiser(patches, patch_positions(noisy), 1 - time, conditioning)
        return -as_latents(predicted.unflatten(-1, (4, -1)).mT.flatten(2), noisy)
