"""Which layers may multiply in 8 bits. Real models have outliers, so the error is measured on the user's own."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from ...weights.eight_bit import INT8, EightBit
from ...weights.storage import quantised_layers
from ..batch import Batch
from ..placement.placement import Placement
from .probe import Probe

ERROR_BOUND = 0.03  # of a layer's output and of its gradient, relative to their length
_MOST_ROWS = 1024  # that are compared
_USUAL_SHARE = 0.75


class _Measuring(EightBit):
    def __init__(self) -> None:
        self.errors: list[Tensor] = []

    def forward(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        return self._compared(super().forward(x, packed, scales), INT8.forward, x, packed, scales)

    def backward(self, gradient: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        return self._compared(super().backward(gradient, packed, scales), INT8.backward, gradient, packed, scales)

    def _compared(self, exact: Tensor, rough: Callable[..., Tensor], rows: Tensor, *weights: Tensor) -> Tensor:
        stride = math.ceil(len(rows) / _MOST_ROWS)
        some = exact[::stride].float()
        self.errors.append((rough(rows[::stride], *weights) - some).norm() / some.norm().clamp(min=1e-30))
        return exact


def measure_errors(probe: Probe, placement: Placement, batch: Batch) -> dict[str, float]:
    """Each layer's worst, for a real image at a low and at a high noise level."""
    probe.follow(placement.exact_and_plain())
    meters = {}
    for path, layer in quantised_layers(probe.predictor.model.denoiser).items():
        meters[path] = layer.storage = _Measuring()
    for quantile in (0.2, 0.8):
        quantiles = torch.full_like(batch.timestep_quantiles, quantile)
        probe.gradient(replace(batch, timestep_quantiles=quantiles).to(probe.predictor.hardware.device))
    return {path: torch.stack(meter.errors).max().item() for path, meter in meters.items() if meter.errors}


def layers_within_bound(errors: Mapping[str, float]) -> tuple[str, ...]:
    """Every choice of layers within a block is compiled anew. So a block takes the usual choice, or none."""
    kinds: dict[str, list[bool]] = {}
    for path, error in errors.items():
        kinds.setdefault(_kind(path), []).append(error <= ERROR_BOUND)
    usual = [path for path in errors if fmean(kinds[_kind(path)]) >= _USUAL_SHARE]
    spoilt = {_block(path) for path in usual if not errors[path] <= ERROR_BOUND}
    return tuple(path for path in usual if _block(path) not in spoilt)


def _block(path: str) -> str:
    return re.sub(r"^(.*(?:blocks|layers)\.\d+)\..*", r"\1", path)


def _kind(path: str) -> str:
    block = _block(path)
    return re.sub(r"\d+", "", block) + path.removeprefix(block)
