"""The families that Tagloom trains."""

from typing import Any

from ..errors import TagloomError
from ..settings import TrainSettings
from .anima.spec import AnimaSpec
from .checkpoint import Checkpoint
from .flux.spec import FluxSpec
from .flux2.spec import Flux2Spec
from .krea2.spec import Krea2Spec
from .sd.spec import StableDiffusionSpec
from .spec import FamilySpec
from .z_image.spec import ZImageSpec

_SPECS = (
    StableDiffusionSpec("sd15"),
    StableDiffusionSpec("sd2"),
    StableDiffusionSpec("sdxl"),
    FluxSpec(),
    AnimaSpec(),
    ZImageSpec(),
    Flux2Spec(),
    Krea2Spec(),
)
FAMILIES: dict[str, FamilySpec] = {spec.name: spec for spec in _SPECS}
DEFAULT_FAMILY = FAMILIES["sd15"]  # the demo's, and what is shown while no model is known


def family_of(checkpoint: Checkpoint) -> FamilySpec:
    if checkpoint.family not in FAMILIES:
        raise TagloomError(f"This Tagloom knows no '{checkpoint.family}' models", "Update it.")
    return FAMILIES[checkpoint.family]


def open_model(checkpoint: Checkpoint, settings: TrainSettings) -> Any:
    """Its `Model`, without weights. This imports torch."""
    return family_of(checkpoint).model_class()(checkpoint, settings)


def foreign_settings(family: FamilySpec) -> list[str]:
    """Those that only other families take."""
    return [name for other in FAMILIES.values() for name in other.takes if name not in family.takes]
