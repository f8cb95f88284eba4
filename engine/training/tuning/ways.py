"""The fast ways that a run could take, in the order in which they are tried."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from ...weights.eight_bit import EIGHT_BIT
from ..batch import Batch
from ..machine.hardware import Hardware
from ..placement.compiling import why_no_compiler
from ..placement.placement import Placement
from ..placement.storages import storage_named
from .int8 import ERROR_BOUND, layers_within_bound, measure_errors
from .probe import Probe

COMPILING = "compiled blocks"
PREFETCHING = "prefetching of swapped blocks"
INT8_PRODUCTS = "8-bit products"
_ATTENTION = {
    "cuda": {"CUDNN_ATTENTION": "cuDNN's attention", "EFFICIENT_ATTENTION": "memory-efficient attention"},
    "cpu": {"MATH": "plain attention"},
}


class Way(NamedTuple):
    title: str
    take: Callable[[Placement], Placement]  # it raises Unavailable where it cannot
    forced: bool = False  # a setting asks for it, so it is kept even where it is no faster
    exact: bool = True
    check: Callable[[Placement, Placement], None] | None = None  # of before and after. It may raise NoChange


class Unavailable(Exception):
    pass


class NoChange(Exception):
    """The pass would be the same with that way as without it."""


def fast_ways(probe: Probe, placement: Placement, real: Batch, tries_all: bool) -> Iterator[Way]:
    """Without `tries_all`, only those that the settings ask for. `real` is a batch of one of the user's images."""
    predictor = probe.predictor
    settings = predictor.settings
    if tries_all and torch.__version__ >= "2.6":
        for kernel, title in _ATTENTION.get(predictor.hardware.device.type, {}).items():
            yield Way(title, partial(replace, attention=kernel), check=partial(_check_attention, probe))
    convolves = any(isinstance(layer, nn.Conv2d) for block in predictor.model.blocks() for layer in block.modules())
    learns_norms = settings.trains_base or settings.train_norms  # torch can crash on their gradients in that layout
    if tries_all and convolves and not (learns_norms or placement.swapped):
        yield Way("the channels-last layout", partial(replace, channels_last=True))
    if tries_all and placement.swapped:
        yield Way(PREFETCHING, partial(replace, prefetch=True))
    if settings.compile or (tries_all and settings.compile is None):
        yield Way(COMPILING, partial(_compiling, predictor.hardware), forced=bool(settings.compile))
    has_int8_weights = storage_named(placement.storage) is EIGHT_BIT
    if has_int8_weights and settings.tries_int8_products and (tries_all or settings.int8_products):
        yield Way(INT8_PRODUCTS, partial(_with_int8, probe, real), forced=bool(settings.int8_products), exact=False)


def _check_attention(probe: Probe, before: Placement, after: Placement) -> None:
    """torch takes another kernel in silence where the preferred one cannot run. Timing that would only show noise."""
    kernels = probe.attention_kernels(after)
    own_name = str(after.attention).replace("_", "").lower()
    runs = any(own_name in name.lower() for name in kernels)
    if not runs and after.attention != "MATH":
        raise NoChange("it does not run with this card, torch and model")
    if kernels == probe.attention_kernels(before):
        raise NoChange("torch takes it by itself")


def _compiling(hardware: Hardware, placement: Placement) -> Placement:
    if reason := why_no_compiler(hardware):
        raise Unavailable(reason)
    return replace(placement, compiled=True)


def _with_int8(probe: Probe, real: Batch, placement: Placement) -> Placement:
    layers = layers_within_bound(measure_errors(probe, placement, real))
    if not layers:
        raise Unavailable(f"this model's layers would be over {ERROR_BOUND:.0%} off")
    return replace(placement, int8_layers=layers)
