"""A part of a model, such as its VAE, that may lie in the model's file or in one of its own."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..weights.listing import Shapes, within
from .checkpoint import Checkpoint, Config

VISION_TOWER = "visual."


class Part(NamedTuple):
    title: str
    setting: str | None  # that names its file
    telltales: tuple[str, ...]  # a key in each of its layouts. What stands before it in a file is the part's prefix
    sizes: Callable[[Shapes], Config]  # raises KeyError or ValueError for another network
    host_prefix: str = ""  # by which ComfyUI knows a text encoder's keys
    usual_names: str = ""  # a pattern for its file's name. Other networks of the same shapes lie in the hosts' folders
    sees: bool | None = None  # whether its file holds a vision tower, where only that tells two encoders apart


def with_part(checkpoint: Checkpoint, name: str, part: Part, path: Path, shapes: Shapes) -> Checkpoint | None:
    """None where that file lacks it."""
    if part.sees is not None and part.sees != any(VISION_TOWER in key for key in shapes):
        return None
    prefixes = {key.removesuffix(telltale) for telltale in part.telltales for key in shapes if key.endswith(telltale)}
    for prefix in sorted(prefixes):
        try:
            sizes = part.sizes(within(shapes, prefix))
        except (KeyError, ValueError):
            continue
        places = checkpoint.places | {name: [str(path), prefix]}
        return replace(checkpoint, configs=checkpoint.configs | {name: sizes}, places=places)
    return None
