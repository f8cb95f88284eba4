"""Writing a transformer's parts with random weights."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ..checkpoint import Config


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
            network = kind(**configs[part]) if library is diffusers else kind(kind.config_class(**configs[part]))
            torch.nn.Module.to(network, dtype or torch.float32).save_pretrained(folder / part, safe_serialization=True)
            index[part] = [library.__name__, name]
    return index


def at_size(tiny: bool, **pairs: tuple[Any, Any]) -> Config:
    """Each is a real and a tiny value."""
    return {name: small if tiny else real for name, (real, small) in pairs.items()}
