"""LoKr (Yeh et al., 2023): the change is a Kronecker product, `w1 ⊗ w2`. Shapes and keys are those of LyCORIS."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...settings import TrainSettings
from ...weights.frozen_layer import weight_shape
from ...weights.lora_file import factorise
from .flat import TensorKind, kaiming_uniform
from .network import FactorLayer, Factors, Network, product_norms

_NAMES = ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b")
_NEUTRAL = {"w2": 0, "w2_b": 0}


class LokrLayer(FactorLayer):
    """It never makes the whole product, which would be as large as the frozen weight."""

    w1: Tensor  # [output groups, input groups], or else `w1_a @ w1_b`
    w1_a: Tensor
    w1_b: Tensor
    w2: Tensor  # [outputs of a group, inputs of a group, ...], or else `w2_a @ w2_b`
    w2_a: Tensor
    w2_b: Tensor

    def __init__(self, base: Any, rank: int, scale: float, settings: TrainSettings) -> None:
        super().__init__(base, 1, rank, scale)
        self.channels, inputs, *kernel = weight_shape(base)
        output_groups, group_outputs = factorise(self.channels, settings.lokr_factor)
        input_groups, group_inputs = factorise(inputs, settings.lokr_factor)
        self.w1_shape = (output_groups, input_groups)
        self.w2_shape = (group_outputs, group_inputs, *kernel)
        self.splits_w1 = (
            settings.lokr_decompose_both and not settings.lokr_full_matrix and rank < max(self.w1_shape) / 2
        )
        self.splits_w2 = not settings.lokr_full_matrix and rank < max(group_outputs, group_inputs) / 2
        if not (self.splits_w1 or self.splits_w2):  # loaders then find no rank to divide alpha by
            self.scale = 1

    def matrices(self) -> tuple[Tensor, Tensor]:
        w1 = self.w1_a @ self.w1_b if self.splits_w1 else self.w1
        if self.splits_w2:
            w2 = (self.w2_a @ self.w2_b).view(self.w2_shape)
        else:
            w2 = self.w2
        return w1 * self.scale, w2

    def weight_change(self) -> Tensor:
        w1, w2 = self.matrices()
        return torch.kron(w1, w2.flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.rescaled(x)
        w1, w2 = self.matrices()
        if isinstance(self.base, nn.Linear):
            within_groups = functional.linear(x.unflatten(-1, (w1.shape[1], -1)), w2)
            change = functional.linear(within_groups.mT, w1).mT.flatten(-2)
        else:
            groups = x.reshape(-1, w2.shape[1], *x.shape[2:])
            within_groups = functional.conv2d(groups, w2, None, self.base.stride, self.base.padding)
            change = (w1 @ within_groups.reshape(len(x), w1.shape[1], -1)).view(len(x), -1, *within_groups.shape[2:])
        return self.base(x) + self.masked(change)


class Lokr(Network):
    def factor_kinds(self) -> list[TensorKind]:
        return [TensorKind(name, f"lokr_{name}", neutral=_NEUTRAL.get(name)) for name in _NAMES]

    def factor_layer(self, base: nn.Linear | nn.Conv2d, parts: int, rank: int, scale: float) -> FactorLayer:
        return LokrLayer(base, rank, scale, self.settings)

    def start_factors(self, layer: Any, random: np.random.Generator) -> Factors:
        factors = {}
        if layer.splits_w1:
            factors["lokr_w1_a"] = kaiming_uniform((layer.w1_shape[0], layer.rank), random)
            factors["lokr_w1_b"] = kaiming_uniform((layer.rank, layer.w1_shape[1]), random)
        else:
            factors["lokr_w1"] = kaiming_uniform(layer.w1_shape, random)
        if layer.splits_w2:
            factors["lokr_w2_a"] = kaiming_uniform((layer.w2_shape[0], layer.rank), random)
            factors["lokr_w2_b"] = torch.zeros(layer.rank, math.prod(layer.w2_shape[1:]))
        else:
            factors["lokr_w2"] = torch.zeros(layer.w2_shape)
        return factors

    def change_norms(self, factors: Factors) -> Tensor:
        def norms(key: str) -> Tensor:
            if key in factors:
                return factors[key].flatten(1).norm(dim=1)
            return product_norms(factors[f"{key}_a"], factors[f"{key}_b"])

        return norms("lokr_w1") * norms("lokr_w2")

    def kohya_arguments(self) -> tuple[str, dict[str, Any]]:
        settings = self.settings
        return "lycoris.kohya", {
            "algo": "lokr",
            "preset": "full" if settings.conv_rank else "attn-mlp",
            "factor": settings.lokr_factor or -1,
            "full_matrix": settings.lokr_full_matrix,
            "decompose_both": settings.lokr_decompose_both,
        }
