"""A part of a model, such as its VAE, that may lie in the model's file or in one of its own."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..weights.listing import Shapes, within
from .checkpoint import Checkpoint, Config


class Part(NamedTuple):
    title: str
    setting: str | None  # that names its file
    telltales: tuple[str, ...]  # a key in each of its layouts. What stands before it in a file is the part's prefix
    sizes: Callable[[Shapes], Config]  # raises KeyError or ValueError for another network
    host_prefix: str = ""  # by which ComfyUI knows a text encoder's keys


def with_part(checkpoint: Checkpoint, name: str, part: Part, path: Path, shapes: Shapes) -> Checkpoint | None:
    """None where that file lacks it."""
    prefixes = {key.removesuffix(telltale) for telltale in part.telltales for key in shapes if key.endswith(telltale)}
    for prefix in sorted(prefixes):
        try:
            sizes = part.sizes(within(shapes, prefix))
        except (KeyError, ValueError):
            continue
        places = checkpoint.places | {name: [str(path), prefix]}
        return replace(checkpoint, configs=checkpoint.configs | {name: sizes}, places=places)
    return None
