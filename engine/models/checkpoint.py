"""What a base model is, as far as its headers tell. Reading this needs no torch and loads no weights."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import TagloomError
from ..files import read_text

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
    tokenizer: str = "clip"  # the one that captions are counted and cut with
    places: dict[str, list[str]] = field(default_factory=dict)  # of FLUX's and Anima's parts: a file, and a key prefix

    @property
    def is_whole(self) -> bool:
        """Whether a full fine-tune of it holds the text encoders and the VAE too."""
        return "unet" in self.configs

    def files(self) -> list[Path]:
        path = Path(self.path)
        own = [file for part in self.configs for file in weight_files(path / part)] if path.is_dir() else [path]
        return [*sorted(own), *dict.fromkeys(Path(file) for file, _ in self.places.values() if file != self.path)]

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


def read_header(path: Path) -> tuple[Shapes, dict[str, str]]:
    try:
        with safe_open(str(path), "np") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise TagloomError(
            f"{path}: not a checkpoint, or not a whole one ({error}). Download it again, or pick another file."
        ) from None


def read_json(path: Path) -> Config:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise TagloomError(f"{path}: not a valid config ({error}). Download the model again.") from None


def part_configs(folder: Path, parts: Iterable[str]) -> dict[str, Config]:
    configs = {}
    for part in parts:
        if not weight_files(folder / part):
            raise TagloomError(
                f"{folder / part}: holds no .safetensors weights. Download the whole model in that form."
            )
        configs[part] = read_json(folder / part / "config.json")
    return configs


def within(shapes: Shapes, prefix: str) -> Shapes:
    return {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)}


def tensors_within(path: str, prefix: str) -> dict[str, Any]:
    """Unlike the rest of this module, it reads weights, and needs torch."""
    with safe_open(path, "pt") as file:
        return {key.removeprefix(prefix): file.get_tensor(key) for key in file.keys() if key.startswith(prefix)}  # noqa: SIM118


def count_keys(shapes: Shapes, key: Callable[[int], str]) -> int:
    return next(number for number in count() if key(number) not in shapes)


def renamed(name: str, words: dict[str, str]) -> str:
    name = f".{name}."
    for old, new in words.items():
        name = name.replace(f".{old}.", f".{new}.")
    return name[1:-1]
