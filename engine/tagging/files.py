"""A tagger's files: on the hub, or as timm, kohya and the hosts' taggers keep them."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from ..captions.rules import is_emoticon
from ..errors import TagloomError
from ..files import read_bytes, typed_path
from ..model_files.hub import snapshot

GENERAL = "0"
CHARACTER = "4"  # ratings are 9
_LIST = "selected_tags.csv"


class Label(NamedTuple):
    tag: str
    category: str


class TaggerFiles(NamedTuple):
    weights: Path  # safetensors with timm's config.json beside it, or ONNX
    listing: Path

    def labels(self) -> list[Label]:
        try:
            rows = csv.DictReader(read_bytes(self.listing, 50 * 10**6).decode("utf-8-sig").splitlines())
            return [Label(_as_tag(row["name"]), row["category"].strip()) for row in rows]
        except (KeyError, ValueError, AttributeError, TypeError, csv.Error):
            raise TagloomError("not a list of tags", "It needs the columns name and category.", self.listing) from None


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", name.strip())) and not typed_path(name).exists()


def find_tagger(name: str) -> TaggerFiles:
    """It downloads one that the hub holds."""
    if is_hub_name(name):
        path = snapshot(name.strip(), allow_patterns=["config.json", "model.safetensors", _LIST])
    else:
        path = typed_path(name)
    if (path / "config.json").is_file() and (path / "model.safetensors").is_file():
        found = [path / "model.safetensors"]
    else:
        found = sorted(path.glob("*.onnx"))
        if path.is_file() and path.suffix.lower() == ".onnx":
            found = [path]
    if len(found) > 1:
        raise TagloomError("holds several taggers", f"Name one of them, such as {found[0]}", path)
    for weights in filter(Path.is_file, found):
        if listing := next(filter(Path.is_file, (weights.with_suffix(".csv"), weights.with_name(_LIST))), None):
            return TaggerFiles(weights, listing)
    raise TagloomError("no tagger", f"Give a folder with {_LIST}, and model.safetensors or an .onnx file.", path)


def _as_tag(name: str) -> str:
    return name if is_emoticon(name) else name.replace("_", " ")
