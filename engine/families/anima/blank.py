"""Anima with random weights, for the demo, the tests and the benchmarks."""

from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from ..checkpoint import Config
from ..flow.blank import at_size, write_networks
from ..parts.tokenizer_files import write_qwen_tokenizer, write_t5_tokenizer

_CLASSES = {
    "transformer": "CosmosTransformer3DModel",
    "text_conditioner": "AnimaTextConditioner",
    "vae": "AutoencoderKLQwenImage",
    "text_encoder": "Qwen3Model",
}


def blank_configs(family: str, tiny: bool) -> dict[str, Config]:
    cosmos = at_size(
        tiny,
        num_attention_heads=(16, 2),
        attention_head_dim=(128, 24),
        num_layers=(28, 2),
        text_embed_dim=(1024, 32),
        adaln_lora_dim=(256, 8),
    )
    conditioner = at_size(
        tiny,
        source_dim=(1024, 16),
        target_dim=(1024, 32),
        model_dim=(1024, 32),
        num_layers=(6, 1),
        num_attention_heads=(16, 2),
    )
    qwen = at_size(
        tiny,
        hidden_size=(1024, 16),
        intermediate_size=(3072, 32),
        num_hidden_layers=(28, 2),
        head_dim=(128, 8),
        num_attention_heads=(16, 4),
        num_key_value_heads=(8, 2),
    )
    return {
        "transformer": cosmos | {"rope_scale": [1.0, 4.0, 4.0], "extra_pos_embed_type": None},
        "text_conditioner": conditioner | {"target_vocab_size": 32128},
        "vae": at_size(tiny, base_dim=(96, 8)),
        "text_encoder": qwen | {"vocab_size": 151936, "rope_theta": 1e6},
    }


def write_blank_model(folder: Path, family: str, configs: dict[str, Config], dtype: torch.dtype | None) -> None:
    write_networks(folder, _CLASSES, configs, dtype)
    FlowMatchEulerDiscreteScheduler(shift=3.0).save_pretrained(folder / "scheduler")
    write_t5_tokenizer(folder / "t5_tokenizer")
    write_qwen_tokenizer(folder / "tokenizer")
