"""FLUX.2 Klein 4B with random weights, for the demo, the tests and the benchmarks."""

from pathlib import Path

import torch

from ..checkpoint import Config
from ..flow.blank import at_size, blank_vae, write_qwen_model
from ..parts.qwen import blank_qwen
from .spec import flux2_vae_config


def blank_configs(family: str, tiny: bool) -> dict[str, Config]:
    transformer = at_size(
        tiny,
        num_layers=(5, 1),
        num_single_layers=(20, 2),
        attention_head_dim=(128, 32),
        num_attention_heads=(24, 2),
        joint_attention_dim=(7680, 48),
        axes_dims_rope=([32] * 4, [8] * 4),
    )
    return {
        "transformer": transformer | {"guidance_embeds": False},
        "vae": flux2_vae_config(blank_vae(tiny)),
        "text_encoder": blank_qwen(tiny),
    }


def write_blank_model(folder: Path, family: str, configs: dict[str, Config], dtype: torch.dtype | None) -> None:
    write_qwen_model(folder, {"transformer": "Flux2Transformer2DModel", "vae": "AutoencoderKLFlux2"}, configs, dtype)
