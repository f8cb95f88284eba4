"""FLUX.1 behind the family protocol."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from transformers import T5Config, T5EncoderModel

from ...captions.tokenizer import clip_tokenizer
from ...settings import TrainSettings
from ...settings.captions import CHUNK_TOKENS
from ..checkpoint import Checkpoint, renamed
from ..sd.clip import ClipEncoder
from ..sd.keys import vae_slot
from ..sd.model import Vae
from ..sd.variants import VAE_PREFIX
from .layout import CLIP_L
from .model import FlowModel, Place

_OUTSIDE = {
    "time_text_embed.timestep_embedder": "time_in",
    "time_text_embed.text_embedder": "vector_in",
    "time_text_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "context_embedder": "txt_in",
    "x_embedder": "img_in",
    "proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
}
# A block's layers: each original name, with the layers that are stacked under it.
_DOUBLE = {
    "img_mod.lin": ["norm1.linear"],
    "txt_mod.lin": ["norm1_context.linear"],
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "img_attn.norm.query_norm": ["attn.norm_q"],
    "img_attn.norm.key_norm": ["attn.norm_k"],
    "txt_attn.norm.query_norm": ["attn.norm_added_q"],
    "txt_attn.norm.key_norm": ["attn.norm_added_k"],
    "img_attn.proj": ["attn.to_out.0"],
    "txt_attn.proj": ["attn.to_add_out"],
    "img_mlp.0": ["ff.net.0.proj"],
    "img_mlp.2": ["ff.net.2"],
    "txt_mlp.0": ["ff_context.net.0.proj"],
    "txt_mlp.2": ["ff_context.net.2"],
}
_SINGLE = {
    "modulation.lin": ["norm.linear"],
    "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
    "linear2": ["proj_out"],
    "norm.query_norm": ["attn.norm_q"],
    "norm.key_norm": ["attn.norm_k"],
}


class Flux(FlowModel):
    vae_class = AutoencoderKL
    text_window = 32  # 16 captions: T5's attention holds 64 square matrices for each

    def __init__(self, checkpoint: Checkpoint, settings: TrainSettings) -> None:
        self.checkpoint, configs, self.exported = checkpoint, checkpoint.configs, {"transformer": ""}
        self.schedule = {"prediction_type": "flow", "training_shift": None, "sampling_shift": None}
        with torch.device("meta"):
            self.denoiser = FluxTransformer2DModel.from_config(configs["transformer"])
            clip = ClipEncoder(CLIP_L, configs["text_encoder"], 1, False)
            clip.text_projection = nn.Identity()
            self.text_encoders = {
                "text_encoder": clip,
                "text_encoder_2": T5EncoderModel(T5Config.from_dict(configs["text_encoder_2"])).encoder,
            }

    def place(self, part: str, name: str) -> Place:
        if part == "vae":
            return Place(vae_slot(self.checkpoint.configs[part], name).key.removeprefix(VAE_PREFIX))
        if part == "text_encoder_2":
            return Place("shared.weight" if name == "embed_tokens.weight" else f"encoder.{name}")
        if part == "text_encoder":
            return Place(name)
        if not (block := re.fullmatch(r"(single_)?transformer_blocks\.(\d+)\.(.+)\.(\w+)", name)):
            return Place(renamed(name, _OUTSIDE), swapped=name.startswith("norm_out."))
        single, number, layer, kind = block.groups()
        key, stacked = next(entry for entry in (_SINGLE if single else _DOUBLE).items() if layer in entry[1])
        key = f"{single or 'double_'}blocks.{number}.{key}.{'scale' if key.endswith('_norm') else kind}"
        return Place(key, stacked.index(layer) * self.denoiser.inner_dim)

    def folder_key(self, part: str, name: str, keys: Mapping[str, Any]) -> str:
        return self.place(part, name).key if part == "text_encoder_2" else super().folder_key(part, name, keys)

    def blocks(self) -> list[nn.Module]:
        return [*self.denoiser.transformer_blocks, *self.denoiser.single_transformer_blocks]

    def load_autoencoder(self, device: torch.device) -> Vae:
        return Vae(self.loaded_vae(device))

    def second_tokenizer(self) -> tuple[Tokenizer, int]:
        return clip_tokenizer(), CHUNK_TOKENS

    def encode_text(self, tokens: Tensor) -> dict[str, Tensor]:
        """T5 reads all 512 places without a mask, as in the model's own training. CLIP gives only its pooled output."""
        conditioning = {
            "states": self.text_encoders["text_encoder_2"](tokens[:, 0].clamp(min=0))[0],
            "pooled": self.text_encoders["text_encoder"](tokens[:, 1:, :CHUNK_TOKENS])[1],
        }
        if self.denoiser.config.guidance_embeds:  # trained at 1, the distilled guidance stays as it is
            conditioning["guidance"] = torch.ones(len(tokens), device=tokens.device)
        return conditioning

    def predict(self, noisy: Tensor, time: Tensor, conditioning: dict[str, Tensor], geometry: Tensor) -> Tensor:
        patches, states = functional.pixel_unshuffle(noisy, 2), conditioning["states"].to(noisy.dtype)
        axes = (torch.arange(size, device=noisy.device, dtype=torch.float32) for size in (1, *patches.shape[2:]))
        predicted = self.denoiser(
            hidden_states=patches.flatten(2).transpose(1, 2),
            encoder_hidden_states=states,
            pooled_projections=conditioning["pooled"].to(noisy.dtype),
            timestep=time,
            img_ids=torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 2),
            txt_ids=torch.zeros(states.shape[1], 3, device=noisy.device),
            guidance=conditioning.get("guidance"),
            return_dict=False,
        )[0]
        return functional.pixel_shuffle(predicted.transpose(1, 2).unflatten(2, patches.shape[2:]), 2)

    def lora_targets(self, text: bool, convolutions: bool = False) -> dict[str, tuple[nn.Module, str]]:
        return {f"transformer.{path}": (self.denoiser, path) for path in self.adapted_layers()}

    def metadata(self, lora: bool) -> dict[str, str]:
        kind = "dev" if self.denoiser.config.guidance_embeds else "schnell"
        return {
            "ss_base_model_version": "flux1",
            "modelspec.architecture": f"flux-1-{kind}" + "/lora" * lora,
            "modelspec.implementation": "https://github.com/black-forest-labs/flux",
        }
