"""The ways in which frozen weights can be held, and which of them a run may use."""

from ...settings import TrainSettings
from ...weights.eight_bit import EIGHT_BIT
from ...weights.storage import Storage

# The most exact first. States keep these names. Where one is asked for, None stands for the weights as they are.
STORAGES: dict[str, Storage] = {"eight_bit": EIGHT_BIT}


def allowed_storages(settings: TrainSettings) -> list[str | None]:
    """In the order of preference."""
    if settings.trains_base:
        return [None]
    optional = []
    for name, storage in STORAGES.items():
        is_wanted = storage.is_wanted(settings)
        if is_wanted:
            return [name]
        if is_wanted is None:
            optional.append(name)
    return [None, *optional]


def storage_named(name: str | None) -> Storage | None:
    return STORAGES[name] if name else None
