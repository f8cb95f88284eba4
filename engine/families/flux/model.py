"""FLUX.1 behind the family protocol."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import T5Config, T5EncoderModel

from ...captions.draw import Draw
from ...captions.tokenizer import clip_tokenizer
from ...settings import TrainSettings
from ...settings.tokenizers import CHUNK_TOKENS, T5_TOKENS
from ...weights.places import Place
from ..checkpoint import Checkpoint
from ..flow.model import FlowModel
from ..flow.t5_tokens import t5_and_second
from ..parts.autoencoders import Vae
from ..parts.clip_encoder import ClipEncoder
from ..parts.layers import QKV, Compiler
from ..parts.positions import as_latents, as_patches, patch_positions
from ..parts.t5 import t5_place
from ..parts.vae import vae_key
from .blocks import TEXT_QKV, double_block, flux_forward, single_block
from .keys import flux_place
from .spec import CLIP_L, SCHNELL, SCHNELL_TOKENS


class Flux(FlowModel):
    vae_class = AutoencoderKL
    text_window = 32  # 16 captions: T5's attention holds 64 square matrices for each

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self.checkpoint = checkpoint
        configs = checkpoint.configs
        is_schnell = checkpoint.variant == SCHNELL
        self.exported = {"transformer": ""}
        self.schedule = {"prediction_type": "flow", "training_shift": None, "sampling_shift": None}
        self.takes_cfg = not (is_schnell or configs["transformer"].get("guidance_embeds"))
        self._t5_length = T5_TOKENS + 1
        if is_schnell:
            self._t5_length = SCHNELL_TOKENS + 1
            self.schedule["sampling_shift"] = 1.0
        with torch.device("meta"):
            self.denoiser = FluxTransformer2DModel.from_config(configs["transformer"])
            clip = ClipEncoder(CLIP_L, configs["text_encoder"], 1, False)
            clip.text_projection = nn.Identity()
            self.text_encoders = {
                "text_encoder": clip,
                "text_encoder_2": T5EncoderModel(T5Config.from_dict(configs["text_encoder_2"])).encoder,
            }
        self.denoiser.forward = partial(flux_forward, self.denoiser)

    def place(self, part: str, name: str) -> Place:
        if part == "vae":
            return Place(vae_key(self.checkpoint.configs[part], name))
        if part == "text_encoder_2":
            return t5_place(name)
        if part == "text_encoder":
            return Place(name)
        return flux_place(name, self.denoiser.inner_dim)

    def blocks(self) -> list[nn.Module]:
        return [*self.denoiser.transformer_blocks, *self.denoiser.single_transformer_blocks]

    def block_forward(self, block: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        is_double = block in self.denoiser.transformer_blocks
        return partial(compiler(double_block if is_double else single_block), block)

    def shared_inputs(self) -> Iterator[tuple[str, Sequence[str]]]:
        for number in range(len(self.denoiser.transformer_blocks)):
            yield f"transformer_blocks.{number}.attn", QKV
            yield f"transformer_blocks.{number}.attn", TEXT_QKV
        for number in range(len(self.denoiser.single_transformer_blocks)):
            yield f"single_transformer_blocks.{number}.attn", QKV

    def load_autoencoder(self, device: torch.device) -> Vae:
        return Vae(self.loaded_vae(device))

    def tokenize(self, draws: Iterable[Draw], ids: Tensor) -> Tensor:
        return t5_and_second(draws, len(ids), clip_tokenizer(), CHUNK_TOKENS)

    def encode_text(self, tokens: Tensor) -> dict[str, Tensor]:
        """T5 reads all its places without a mask, as in the model's own training. CLIP gives only its pooled output."""
        conditioning = {
            "states": self.text_encoders["text_encoder_2"](tokens[:, 0, : self._t5_length].clamp(min=0))[0],
            "pooled": self.text_encoders["text_encoder"](tokens[:, 1:, :CHUNK_TOKENS])[1],
        }
        if self.denoiser.config.guidance_embeds:  # trained at 1, the distilled guidance stays as it is
            conditioning["guidance"] = torch.ones(len(tokens), device=tokens.device)
        return conditioning

    def stand_in_text(self, tokens: Tensor) -> dict[str, Tensor]:
        config = self.denoiser.config
        return {
            "states": torch.empty(len(tokens), self._t5_length, config.joint_attention_dim),
            "pooled": torch.empty(len(tokens), config.pooled_projection_dim),
            "guidance": torch.empty(len(tokens)),
        }

    def predict(self, noisy: Tensor, time: Tensor, conditioning: dict[str, Tensor]) -> Tensor:
        positions = functional.pad(patch_positions(noisy), (0, 0, conditioning["states"].shape[1], 0))
        return as_latents(self.denoiser(as_patches(noisy), positions, time, conditioning), noisy)

    def lora_name(self, path: str) -> str:
        return f"transformer.{path}"

    def metadata(self, lora: bool) -> dict[str, str]:
        kind = "dev" if self.denoiser.config.guidance_embeds else "schnell"
        return {
            "ss_base_model_version": "flux1",
            "modelspec.architecture": f"flux-1-{kind}/lora" if lora else f"flux-1-{kind}",
            "modelspec.implementation": "https://github.com/black-forest-labs/flux",
        }
