"""Running one pass under a placement, for its gradient and its time. The weights end as they were."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Batch
from ..machine.hardware import Hardware
from ..placement.blocks import Blocks
from ..placement.placement import Placement
from ..predictor import Predictor

_MOST_LEAVES = 16
_FP16_SCALE = 1024  # keeps its gradients from vanishing


class Measure(NamedTuple):
    gradient: Tensor  # a sample of it
    seconds: float
    first_seconds: float  # of the first pass, which compiles


class Probe:
    def __init__(self, predictor: Predictor, blocks: Blocks, batch: Batch) -> None:
        self.predictor = predictor
        self.batch = batch.to(predictor.hardware.device)
        self._blocks = blocks
        leaves = predictor.adapter.leaves
        self._leaves = leaves[:: math.ceil(len(leaves) / _MOST_LEAVES)]
        self._measures: dict[Placement, Measure] = {}

    def measure(self, placement: Placement) -> Measure:
        if placement not in self._measures:
            self._blocks.follow(placement)
            with self._nudged():
                first = seconds_of(partial(self.gradient, self.batch), self.predictor.hardware, 1)
                # The second pass's, which is the first to prefetch.
                gradient = self.gradient(self.batch).cpu()
                seconds = seconds_of(partial(self.gradient, self.batch), self.predictor.hardware)
            self._measures[placement] = Measure(gradient, seconds, first)
        return self._measures[placement]

    def follow(self, placement: Placement) -> None:
        self._blocks.follow(placement)

    def gradient(self, batch: Batch) -> Tensor:
        """It leaves no gradients behind, and so moves no weight under fused_backward."""
        scale = _FP16_SCALE if self.predictor.hardware.precision == "fp16" else 1
        with self.predictor.adapter.bound():
            gradients = torch.autograd.grad(scale * self.predictor.loss(batch), self._leaves, allow_unused=True)
        return torch.cat([sample_of(gradient).float() for gradient in gradients if gradient is not None])

    @contextmanager
    def _nudged(self) -> Iterator[None]:
        """An adapter starts with zeros in it, which would hide half of its gradients."""
        if self.predictor.settings.trains_base:
            yield
            return
        kept = [leaf.detach().to("cpu", copy=True) for leaf in self._leaves]
        generator = torch.Generator(self._leaves[0].device).manual_seed(0)
        try:
            for leaf in self._leaves:
                leaf.data.add_(torch.empty_like(leaf).normal_(0, 0.005, generator=generator))
            yield
        finally:
            for leaf, weights in zip(self._leaves, kept, strict=True):
                leaf.data.copy_(weights)


def seconds_of(work: Callable[[], object], hardware: Hardware, times: int = 2) -> float:
    """The best of so many times."""
    found = []
    for _ in range(times):
        hardware.synchronize()
        start = time.perf_counter()
        work()
        hardware.synchronize()
        found.append(time.perf_counter() - start)
    return min(found)


def sample_of(tensor: Tensor) -> Tensor:
    """About 262,144 of its values, at an odd stride so as to reach every column."""
    return tensor.detach().flatten()[:: tensor.numel() >> 18 | 1].clone()
