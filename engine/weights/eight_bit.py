"""A frozen linear layer in one byte for each weight, and the two ways of multiplying by it."""

from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_ROWS = 17  # that torch multiplies in 8 bits on a GPU


class Widened:
    """The weights are widened for each product, so any device runs it. It saves only memory."""

    def forward(self, x: Tensor, weight: Tensor, steps: Tensor) -> Tensor:
        return x @ (weight * steps).T

    def backward(self, gradient: Tensor, weight: Tensor, steps: Tensor) -> Tensor:
        # In the other order, or the compiler would share the widened weight with the forward pass, and keep it.
        return gradient @ (steps * weight)


class Int8(Widened):
    """The other side is rounded to 8 bits too, each row with its own scale. It changes the result."""

    def forward(self, x: Tensor, weight: Tensor, steps: Tensor) -> Tensor:
        if x.shape[0] < _FEWEST_ROWS:
            return super().forward(x, weight, steps)
        rows, scales = quantise_rows(x.float())
        return (torch._int_mm(rows, weight.T) * scales * steps.T).to(x.dtype)

    def backward(self, gradient: Tensor, weight: Tensor, steps: Tensor) -> Tensor:
        if gradient.shape[0] < _FEWEST_ROWS:
            return super().backward(gradient, weight, steps)
        rows, scales = quantise_rows(gradient.float() * steps.T)
        by_columns = weight.T.contiguous().T  # the one layout that every card multiplies at full speed
        return (torch._int_mm(rows, by_columns) * scales).to(gradient.dtype)


WIDENED = Widened()
INT8 = Int8()


class EightBitLinear(nn.Linear):
    steps: Tensor  # [outputs, 1]: the scale of each row

    def __init__(self, weight: Tensor, steps: Tensor) -> None:
        super().__init__(weight.shape[1], len(weight), bias=False, device="meta")
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("steps", steps, persistent=False)
        self.products = WIDENED

    @classmethod
    def of(cls, weight: Tensor, bias: nn.Parameter | None) -> "EightBitLinear":
        """Each row is rounded to 255 levels between its extremes."""
        steps = (weight.abs().amax(1, keepdim=True).float() / 127).clamp(min=_smallest_step(weight)).to(weight.dtype)
        layer = cls((weight.float() / steps).round().clamp(-127, 127).to(torch.int8), steps)
        layer.register_parameter("bias", bias)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        y = _Product.apply(x.reshape(-1, x.shape[-1]), self.weight, self.steps, self.products)
        if self.bias is not None:
            y = y + self.bias
        return y.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """Autograd by itself would keep each widened weight until the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, steps: Tensor, products: Widened) -> Tensor:
        context.save_for_backward(weight, steps)
        context.products = products
        return products.forward(x, weight, steps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight, steps = context.saved_tensors
        return context.products.backward(gradient, weight, steps), None, None, None


def quantise_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (values / scales).round().to(torch.int8), scales


def wide_weight(layer: Any, device: torch.device) -> Tensor:
    """Of any frozen layer, wherever and however it is held."""
    weight = layer.weight.to(device)
    return weight * layer.steps if isinstance(layer, EightBitLinear) else weight


def _smallest_step(weight: Tensor) -> float:
    return max(1e-20, torch.finfo(weight.dtype).tiny * torch.finfo(weight.dtype).eps)
