"""FLUX.1 with random weights, for the demo, the tests and the benchmarks."""

import json
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from ..checkpoint import Config
from ..flow.blank import at_size, blank_vae, write_networks
from ..parts.clip import clip_config
from ..parts.tokenizer_files import write_clip_tokenizer, write_t5_tokenizer
from .spec import CLIP_L, FLUX_VAE

_CLASSES = {
    "transformer": "FluxTransformer2DModel",
    "vae": "AutoencoderKL",
    "text_encoder": "CLIPTextModel",
    "text_encoder_2": "T5EncoderModel",
}


def blank_configs(family: str, tiny: bool) -> dict[str, Config]:
    flux = at_size(
        tiny,
        num_layers=(19, 1),
        num_single_layers=(38, 2),
        attention_head_dim=(128, 32),
        num_attention_heads=(24, 2),
        joint_attention_dim=(4096, 16),
        pooled_projection_dim=(768, 32),
        axes_dims_rope=([16, 56, 56], [4, 14, 14]),
    )
    t5 = at_size(tiny, d_model=(4096, 16), d_ff=(10240, 32), d_kv=(64, 8), num_heads=(64, 2), num_layers=(24, 1))
    clip = at_size(tiny, width=(768, 32), layers=(12, 2), inner=(3072, 64))
    return {
        "transformer": flux | {"in_channels": 64, "guidance_embeds": True},
        "vae": blank_vae(tiny) | FLUX_VAE,
        "text_encoder": clip_config(CLIP_L, **clip),
        "text_encoder_2": t5 | {"vocab_size": 32128, "feed_forward_proj": "gated-gelu"},
    }


def write_blank_model(folder: Path, family: str, configs: dict[str, Config], dtype: torch.dtype | None) -> None:
    index = write_networks(folder, _CLASSES, configs, dtype)
    FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True).save_pretrained(folder / "scheduler")
    write_clip_tokenizer(folder / "tokenizer", "<|endoftext|>")
    write_t5_tokenizer(folder / "tokenizer_2")
    index |= {
        "_class_name": "FluxPipeline",
        "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "tokenizer_2": ["transformers", "T5TokenizerFast"],
    }
    (folder / "model_index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
