"""LoHa (Hyeon-Woo et al., 2021): the change is the elementwise product of two low-rank matrices, as in LyCORIS."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ...weights.frozen_layer import weight_shape
from .flat import TensorKind
from .network import FactorLayer, Factors, Network

_NAMES = ("w1_a", "w1_b", "w2_a", "w2_b")
_NEUTRAL = {"w2_a": 0}


def hadamard(w1_a: Tensor, w1_b: Tensor, w2_a: Tensor, w2_b: Tensor) -> Tensor:
    return (w1_a @ w1_b) * (w2_a @ w2_b)


class LohaLayer(FactorLayer):
    w1_a: Tensor  # [outputs, rank]
    w1_b: Tensor  # [rank, inputs * kernel]
    w2_a: Tensor
    w2_b: Tensor

    def __init__(self, base: Any, rank: int, scale: float) -> None:
        super().__init__(base, 1, rank, scale)
        self.shape = weight_shape(base)
        self.channels = self.shape[0]

    def weight_change(self) -> Tensor:
        return hadamard(self.w1_a * self.scale, self.w1_b, self.w2_a, self.w2_b)

    def forward(self, x: Tensor) -> Tensor:
        x = self.rescaled(x)
        factors = (self.w1_a * self.scale, self.w1_b, self.w2_a, self.w2_b)
        # Kept for the backward pass, the changes would be three times the size of the model.
        change = checkpoint(self._change, x, *factors, use_reentrant=False, preserve_rng_state=False)
        return self.base(x) + self.masked(change)

    def _change(self, x: Tensor, *factors: Tensor) -> Tensor:
        weight = hadamard(*factors).view(self.shape)
        if isinstance(self.base, nn.Linear):
            return functional.linear(x, weight)
        return functional.conv2d(x, weight, None, self.base.stride, self.base.padding)


class Loha(Network):
    def factor_kinds(self) -> list[TensorKind]:
        return [TensorKind(name, f"hada_{name}", neutral=_NEUTRAL.get(name)) for name in _NAMES]

    def factor_layer(self, base: nn.Linear | nn.Conv2d, parts: int, rank: int, scale: float) -> FactorLayer:
        return LohaLayer(base, rank, scale)

    def start_factors(self, layer: Any, random: np.random.Generator) -> Factors:
        tall = (layer.shape[0], layer.rank)
        wide = (layer.rank, layer.shape[1:].numel())
        return {
            "hada_w1_a": torch.from_numpy(random.normal(0, 0.1, tall)).float(),
            "hada_w1_b": torch.from_numpy(random.normal(0, 1, wide)).float(),
            "hada_w2_a": torch.zeros(tall),
            "hada_w2_b": torch.from_numpy(random.normal(0, 1, wide)).float(),
        }

    def change_norms(self, factors: Factors) -> Tensor:
        return torch.stack([hadamard(*own).norm() for own in zip(*factors.values(), strict=True)])

    def kohya_arguments(self) -> tuple[str, dict[str, Any]]:
        return "lycoris.kohya", {"algo": "loha", "preset": "full" if self.settings.conv_rank else "attn-mlp"}
