"""Completing a checkpoint with the text encoders and the VAE that the settings name."""

from pathlib import Path

from ..errors import TagloomError
from ..families.checkpoint import Checkpoint
from ..families.part import Part, difference, other_network, with_part
from ..families.table import family_of
from ..files import typed_path
from ..settings import TrainSettings
from ..weights.listing import check_readable, list_weights, shapes_of


def with_part_files(checkpoint: Checkpoint, settings: TrainSettings) -> Checkpoint:
    """A file that the settings name takes the place of the model's own part."""
    family = family_of(checkpoint)
    for name, part in family.parts(checkpoint).items():
        given = getattr(settings, part.setting) if part.setting else None
        if given:
            checkpoint = with_part_file(checkpoint, name, part, typed_path(given))
        elif name not in checkpoint.configs:
            check_readable(family.weights(checkpoint, name).values())  # it may be there, and packed beyond recognition
            model = checkpoint.pickle or checkpoint.path
            raise TagloomError(f"holds no {part.title}", f"Set {part.setting} to that file.", model)
        check_readable(family.weights(checkpoint, name).values())
    family.check_parts(checkpoint)
    return checkpoint


def with_part_file(checkpoint: Checkpoint, name: str, part: Part, path: Path) -> Checkpoint:
    if not path.is_file():
        raise TagloomError("no such file", f"Set {part.setting} to a .safetensors file.", path)
    weights = list_weights(path)
    found = with_part(checkpoint, name, part, path, shapes_of(weights))
    if not found:
        check_readable(weights.values())
        raise other_network(part, path)
    return found


def check_part_files(checkpoint: Checkpoint) -> None:
    """Refuses a look-alike in a file of its own. Not for a stored run, which goes on with whatever it began with."""
    for name, part in family_of(checkpoint).parts(checkpoint).items():
        file = checkpoint.source(name)
        if file != checkpoint.path and (reason := difference(part, shapes_of(checkpoint.weights(name)))):
            raise other_network(part, file, reason)
