"""Z-Image with random weights, for the demo, the tests and the benchmarks."""

from pathlib import Path

import torch

from ..checkpoint import Config
from ..flow.blank import at_size, blank_vae, write_qwen_model
from ..flux.spec import FLUX_VAE
from ..parts.qwen import blank_qwen


def blank_configs(family: str, tiny: bool) -> dict[str, Config]:
    transformer = at_size(
        tiny,
        dim=(3840, 96),
        n_layers=(30, 2),
        n_refiner_layers=(2, 1),
        n_heads=(30, 3),
        n_kv_heads=(30, 3),
        cap_feat_dim=(2560, 16),
        axes_dims=([32, 48, 48], [8, 12, 12]),
    )
    return {"transformer": transformer, "vae": blank_vae(tiny) | FLUX_VAE, "text_encoder": blank_qwen(tiny)}


def write_blank_model(folder: Path, family: str, configs: dict[str, Config], dtype: torch.dtype | None) -> None:
    write_qwen_model(folder, {"transformer": "ZImageTransformer2DModel", "vae": "AutoencoderKL"}, configs, dtype)
