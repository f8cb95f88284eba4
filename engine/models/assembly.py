"""Completing a checkpoint with the text encoders and the VAE that the settings name."""

from pathlib import Path

from ..errors import TagloomError
from ..files import typed_path
from ..settings import TrainSettings
from ..weights.listing import check_readable, list_weights, shapes_of
from .checkpoint import Checkpoint
from .flow import layout as flow
from .part import Part, with_part
from .sd import layout as sd


def parts_of(checkpoint: Checkpoint) -> dict[str, Part]:
    """Those that are looked for by their keys."""
    return flow.PARTS.get(checkpoint.family) or {"vae": sd.vae_part(checkpoint)}


def with_part_files(checkpoint: Checkpoint, settings: TrainSettings) -> Checkpoint:
    """A file that the settings name takes the place of the model's own part."""
    for name, part in parts_of(checkpoint).items():
        given = getattr(settings, part.setting) if part.setting else None
        if given:
            checkpoint = _with_file(checkpoint, name, part, typed_path(given))
        elif name not in checkpoint.configs:
            check_readable(checkpoint.weights(name).values())  # it may be there, and packed beyond recognition
            model = checkpoint.pickle or checkpoint.path
            raise TagloomError(f"holds no {part.title}", f"Set {part.setting} to that file.", model)
        check_readable(checkpoint.weights(name).values())
    flow.check_text_widths(checkpoint)
    return checkpoint


def _with_file(checkpoint: Checkpoint, name: str, part: Part, path: Path) -> Checkpoint:
    if not path.is_file():
        raise TagloomError("no such file", f"Set {part.setting} to a .safetensors file.", path)
    weights = list_weights(path)
    found = with_part(checkpoint, name, part, path, shapes_of(weights))
    if not found:
        check_readable(weights.values())
        raise TagloomError(f"not this model's {part.title}", f"Set {part.setting} to another file.", path)
    return found
