"""What a base model is, as far as its headers tell. Reading this needs no torch and loads no weights."""

import hashlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import TagloomError
from ..files import read_text
from ..settings.tokenizers import DEFAULT_TOKENIZER
from ..weights.listing import Weights, check_part_folder, has_scales, list_weights, weight_files, within

Config = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """Runs store it. Older ones lack the later fields, so a new field's default must change nothing."""

    path: str  # a single file or a diffusers folder
    name: str  # for metadata: never a local path
    family: str
    resolution: int  # what it was trained at
    text_layers: int  # of its shallowest text encoder
    configs: dict[str, Config]  # by diffusers' folder names: unet, vae, text_encoder, scheduler…
    pickle: str | None = None  # the .ckpt that `path` is a copy of, in the cache
    tokenizer: str = DEFAULT_TOKENIZER  # the one that captions are counted and cut with
    places: dict[str, list[str]] = field(default_factory=dict)  # of parts found by their keys: a file, and a key prefix
    scaled: bool = False  # Stable Diffusion in 8 bits with scales, which older runs left out
    variant: str = ""  # within its family, where that changes how it is trained
    extra_lora_layers: list[str] = field(default_factory=list)  # what initial_lora adapts beyond the usual

    def source(self, part: str) -> str:
        """The file or folder that holds a part."""
        return self.places[part][0] if part in self.places else self.path

    def weights(self, part: str, prefix: str = "") -> Weights:
        """Without their prefix. `prefix` is for a part that was not found by its keys, and lies in the model's file."""
        if part in self.places:
            file, prefix = self.places[part]
            return within(list_weights(Path(file)), prefix)
        if Path(self.path).is_dir():
            return list_weights(*weight_files(Path(self.path, part)))
        return within(list_weights(Path(self.path)), prefix)

    def has_scales(self) -> bool:
        """In its own files, and not in those that the settings name."""
        return has_scales(list_weights(*self._own_files()))

    def files(self) -> list[Path]:
        others = dict.fromkeys(Path(file) for file, _ in self.places.values() if file != self.path)
        return [*self._own_files(), *others]

    def _own_files(self) -> list[Path]:
        path = Path(self.path)
        if path.is_dir():
            return sorted(file for part in self.configs for file in weight_files(path / part))
        return [path]

    def digest(self) -> str:
        """Tells models apart by samples from all through their weights: reading 7 GB would delay every start."""
        digest = hashlib.sha256(b"scaled" if self.scaled else b"")  # without its scales it was another model
        for weights in self.files():
            size = weights.stat().st_size
            with weights.open("rb", buffering=0) as file:
                for sample in range(256):
                    file.seek(size * sample // 256)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:16]

    def moved_to(self, found: "Checkpoint") -> "Checkpoint":
        """A stored run's checkpoint at the paths of `found`. All else stays as the run began."""
        return replace(self, path=found.path, pickle=found.pickle, places=found.places)


def untrainable(kind: str, path: str | Path) -> TagloomError:
    return TagloomError(f"{kind}, which Tagloom does not train", "Pick another model.", path)


def read_json(path: Path) -> Config:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise TagloomError(f"{path}: not a valid config ({error}). Download the model again.") from None


def part_configs(folder: Path, parts: Iterable[str], optional: Collection[str]) -> dict[str, Config]:
    """The `optional` parts may be absent, since a setting can name their files."""
    configs = {}
    for part in parts:
        if part in optional and not (folder / part).exists():
            continue
        check_part_folder(folder / part)
        configs[part] = read_json(folder / part / "config.json")
    return configs
