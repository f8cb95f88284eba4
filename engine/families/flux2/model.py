"""FLUX.2 Klein behind the family protocol."""

import math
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
from ..flow.spec import too_old_for
from ..flux.blocks import TEXT_QKV
from ..model import Conditioning
from ..parts.autoencoders import NormedVae
from ..parts.layers import QKV, Compiler
from ..parts.positions import as_latents, as_patches, patch_positions
from .blocks import double_block, flux2_forward, single_block
from .keys import flux2_place

try:
    from diffusers import AutoencoderKLFlux2, Flux2Transformer2DModel
except ImportError:
    raise too_old_for("FLUX.2 Klein") from None

_THINK = 151667
_END_THINK = 151668


def sampling_shift(patches: int, steps: int) -> float:
    """Its authors' fit, between the best logarithms for 10 and for 200 steps."""
    for_200 = 0.00016927 * patches + 0.45666666
    for_10 = 8.73809524e-05 * patches + 1.89833333
    if patches > 4300:
        return math.exp(for_200)
    return math.exp(for_200 + (for_10 - for_200) * (200 - steps) / 190)


class Flux2(QwenFlowModel):
    vae_class = AutoencoderKLFlux2
    latent_channels = 32
    reading = Reading(
        layers=(9, 18, 27),
        after=(END, "\n", START, "assistant\n", _THINK, "\n\n", _END_THINK, "\n\n"),
        reads_padding=True,
    )

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self.checkpoint = checkpoint
        self.exported = {"transformer": ""}
        self.schedule = {"prediction_type": "flow", "training_shift": None, "sampling_shift": sampling_shift}
        with torch.device("meta"):
            self.denoiser = Flux2Transformer2DModel.from_config(checkpoint.configs["transformer"])
        self.denoiser.forward = partial(flux2_forward, self.denoiser)
        self.text_encoders = {"text_encoder": self.new_encoder()}

    def place(self, part: str, name: str) -> Place:
        if part == "transformer":
            return flux2_place(name, self.denoiser.inner_dim)
        return super().place(part, name)

    def blocks(self) -> list[nn.Module]:
        return [*self.denoiser.transformer_blocks, *self.denoiser.single_transformer_blocks]

    def block_forward(self, block: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        if block in self.denoiser.transformer_blocks:
            return partial(compiler(double_block), block)
        return partial(compiler(single_block), block)

    def shared_inputs(self) -> Iterator[tuple[str, Sequence[str]]]:
        for number in range(len(self.denoiser.transformer_blocks)):
            for names in (QKV, TEXT_QKV):
                yield f"transformer_blocks.{number}.attn", names

    def load_autoencoder(self, device: torch.device) -> NormedVae:
        return NormedVae(self.loaded_vae(device))

    def predict(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        """The text's tokens are numbered along a fourth axis."""
        states = conditioning["states"]
        of_words = functional.pad(torch.arange(states.shape[1], device=noisy.device)[:, None], (3, 0))
        positions = torch.cat([of_words, functional.pad(patch_positions(noisy), (0, 1))])
        return as_latents(self.denoiser(as_patches(noisy), positions, time, states), noisy)

    def lora_name(self, path: str) -> str:
        """ComfyUI knows the layers of the time only by their original names."""
        if "modulation" in path or path.startswith("time_"):
            return f"diffusion_model.{flux2_place(f'{path}.weight', 0).key.removesuffix('.weight')}"
        return super().lora_name(path)
