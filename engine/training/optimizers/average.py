"""An exponential moving average of the trained weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Average:
    def __init__(self, parameters: dict[str, nn.Parameter], decay: float) -> None:
        """With a decay of 0 it holds and does nothing."""
        self._decay = decay
        self._current = [parameter.data for parameter in parameters.values()] if decay else []
        self.weights = {name: weight.clone() for name, weight in zip(parameters, self._current, strict=False)}

    def update(self, number: int) -> None:
        """The decay starts low, as in diffusers, so that a short run's average forgets the untrained weights."""
        if self._current:
            decay = 0.0
            if number > 1:
                decay = min(self._decay, number / (number + 9))
            torch._foreach_lerp_(list(self.weights.values()), list(self._current), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for current, average in zip(self._current, self.weights.values(), strict=True):
            held = current.clone()
            current.copy_(average)
            average.copy_(held)
