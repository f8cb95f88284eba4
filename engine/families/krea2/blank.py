"""Krea 2 with random weights, for the demo, the tests and the benchmarks."""

from pathlib import Path

import torch

from ..checkpoint import Config
from ..flow.blank import at_size, write_qwen_model
from ..parts.qwen import blank_qwen

_CLASSES = {"transformer": "Krea2Transformer2DModel", "vae": "AutoencoderKLQwenImage", "text_encoder": "Qwen3VLModel"}


def blank_configs(family: str, tiny: bool) -> dict[str, Config]:
    transformer = at_size(
        tiny,
        num_layers=(28, 2),
        attention_head_dim=(128, 32),
        num_attention_heads=(48, 2),
        num_key_value_heads=(12, 1),
        intermediate_size=(16384, 128),
        text_hidden_dim=(2560, 16),
        text_num_attention_heads=(20, 2),
        text_num_key_value_heads=(20, 2),
        text_intermediate_size=(6912, 32),
        num_layerwise_text_blocks=(2, 1),
        num_refiner_text_blocks=(2, 1),
        axes_dims_rope=([32, 48, 48], [8, 12, 12]),
    )
    return {"transformer": transformer, "vae": at_size(tiny, base_dim=(96, 8)), "text_encoder": blank_qwen(tiny)}


def write_blank_model(folder: Path, family: str, configs: dict[str, Config], dtype: torch.dtype | None) -> None:
    """The vision tower is never run, so it is tiny at any size."""
    text = configs["text_encoder"]
    pairs = text["head_dim"] // 2
    spatial = 5 * pairs // 16
    sections = [pairs - 2 * spatial, spatial, spatial]
    rope = {"rope_theta": 5e6, "rope_scaling": {"rope_type": "default", "mrope_section": sections}}
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": [0]}
    encoder = {"text_config": text | rope, "vision_config": tower | {"out_hidden_size": text["hidden_size"]}}
    write_qwen_model(folder, _CLASSES, configs | {"text_encoder": encoder}, dtype)
