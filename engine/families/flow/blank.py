"""Writing a transformer's parts with random weights."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ..checkpoint import Config
from ..parts.tokenizer_files import write_qwen_tokenizer
from ..parts.vae import vae_config


def write_networks(
    folder: Path, classes: dict[str, str], configs: dict[str, Config], dtype: torch.dtype | None
) -> Config:
    """`classes` names each part's class. Returns their entries for model_index.json."""
    index: Config = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for part, name in classes.items():
            library = transformers if part.startswith("text_encoder") else diffusers
            kind = getattr(library, name)
            if library is diffusers:
                network = kind(**configs[part])
            else:
                network = kind(kind.config_class(**configs[part]))
            torch.nn.Module.to(network, dtype or torch.float32).save_pretrained(folder / part, safe_serialization=True)
            index[part] = [library.__name__, name]
    return index


def blank_vae(tiny: bool) -> Config:
    """Of Stable Diffusion's design."""
    return vae_config(1, **at_size(tiny, widths=((128, 256, 512, 512), (32, 32, 32, 32)), resnets=(2, 1)))


def at_size(tiny: bool, **pairs: tuple[Any, Any]) -> Config:
    """Each is a real and a tiny value."""
    return {name: small if tiny else real for name, (real, small) in pairs.items()}


def write_qwen_model(
    folder: Path, classes: dict[str, str], configs: dict[str, Config], dtype: torch.dtype | None
) -> None:
    write_networks(folder, {"text_encoder": "Qwen3Model"} | classes, configs, dtype)
    write_qwen_tokenizer(folder / "tokenizer")
