"""How a frozen linear layer's weight is held in fewer bits than it computes in."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ..settings import TrainSettings


class Storage(ABC):
    """It holds a weight as two tensors, `packed` and `scales`, each with a row for every output."""

    bits: int  # for each weight
    note: str  # tells the user of it

    @abstractmethod
    def is_wanted(self, settings: TrainSettings) -> bool | None:
        """None leaves it to the planner, which takes it where the card is too small otherwise."""

    @abstractmethod
    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def dequantise(self, packed: Tensor, scales: Tensor) -> Tensor: ...

    def forward(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        return x @ self.dequantise(packed, scales).T

    def backward(self, gradient: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        return gradient @ self.dequantise(packed, scales)

    def passing_bytes(self, weight: Tensor, rows: int, settings: TrainSettings) -> int:
        """The most that a product with so many rows holds for a moment, without the compiler."""
        return 2 * weight.numel()


class QuantisedLinear(nn.Linear):
    """Its `weight` is the packed tensor."""

    scales: Tensor

    def __init__(self, storage: Storage, packed: Tensor, scales: Tensor, inputs: int) -> None:
        super().__init__(inputs, len(packed), bias=False, device="meta")
        self.storage = storage
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.register_buffer("scales", scales, persistent=False)

    @classmethod
    def of(cls, storage: Storage, weight: Tensor, bias: nn.Parameter | None = None) -> "QuantisedLinear":
        packed, scales = storage.quantise(weight)
        layer = cls(storage, packed, scales, weight.shape[1])
        layer.register_parameter("bias", bias)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        y = _Product.apply(x.reshape(-1, x.shape[-1]), self.weight, self.scales, self.storage)
        if self.bias is not None:
            y = y + self.bias
        return y.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """Autograd by itself would keep each dequantised weight until the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, packed: Tensor, scales: Tensor, storage: Storage) -> Tensor:
        context.save_for_backward(packed, scales)
        context.storage = storage
        return storage.forward(x, packed, scales)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        packed, scales = context.saved_tensors
        return context.storage.backward(gradient, packed, scales), None, None, None


def quantised_layers(network: nn.Module) -> dict[str, QuantisedLinear]:
    return {path: layer for path, layer in network.named_modules() if isinstance(layer, QuantisedLinear)}
