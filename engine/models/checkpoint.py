"""What a base model is, as far as its headers tell. Reading this needs no torch and loads no weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Config = dict[str, Any]
Shapes = dict[str, list[int]]


@dataclass(frozen=True)
class Checkpoint:
    path: str  # a single file or a diffusers folder
    name: str  # for metadata: never a local path
    family: str
    resolution: int  # what it was trained at
    text_layers: int  # of its shallowest text encoder
    configs: dict[str, Config]  # by diffusers' folder names: unet, vae, text_encoder, scheduler…
    pickle: str | None = None  # the .ckpt that `path` is a copy of, in the cache

    def files(self) -> list[Path]:
        path = Path(self.path)
        return sorted(file for part in self.configs for file in weight_files(path / part)) if path.is_dir() else [path]

    def digest(self) -> str:
        """Tells models apart by samples from all through their weights: reading 7 GB would delay every start."""
        digest = hashlib.sha256()
        for weights in self.files():
            size = weights.stat().st_size
            with weights.open("rb", buffering=0) as file:
                for sample in range(256):
                    file.seek(size * sample // 256)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:16]


def weight_files(folder: Path) -> list[Path]:
    """The weights of one part of a diffusers folder, perhaps in shards: the plain ones, else the fp16 ones."""
    files = sorted(folder.glob("[!.]*.safetensors"))
    return [file for file in files if "." not in file.stem] or [file for file in files if ".fp16" in file.stem]
