"""A run goes on with the arithmetic that it began with, whatever the card has free now."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..runs.state import State
from ..runs.state_details import read_details
from ..settings import TrainSettings
from .placement.placement import Placement
from .placement.storages import STORAGES, allowed_storages


class Arithmetic(NamedTuple):
    settings: TrainSettings  # which no longer leave 8-bit products to tuning, once a state has decided
    storages: list[str | None]  # that the planner may choose among
    int8_layers: tuple[str, ...] = ()


def arithmetic_details(placement: Placement) -> dict[str, Any]:
    """For a state."""
    flags = {name: name == placement.storage for name in STORAGES}
    return flags | {"int8_layers": placement.int8_layers}


def kept_arithmetic(settings: TrainSettings, state: State | None) -> Arithmetic:
    """A Train Step that continues another may ask for a different one, and then gets it."""
    storages = allowed_storages(settings)
    if not state or settings.trains_base:
        return Arithmetic(settings, storages)
    details = read_details(state)
    earlier = next((name for name in STORAGES if details.get(name)), None)
    storage = earlier if earlier in storages else storages[0]
    int8_layers = ()
    if storage == earlier and settings.int8_products is not False:
        int8_layers = tuple(details["int8_layers"])
    if settings.int8_products and not int8_layers:
        return Arithmetic(settings, [storage])
    return Arithmetic(replace(settings, int8_products=False), [storage], int8_layers)
