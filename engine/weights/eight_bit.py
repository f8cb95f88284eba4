"""A frozen linear layer in one byte for each weight. It computes in the wider type, so any device runs it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class EightBitLinear(nn.Linear):
    def __init__(self, weight: Tensor, bias: bool) -> None:
        """Each row is rounded to 255 levels between its extremes."""
        super().__init__(weight.shape[1], len(weight), bias, device="meta")
        steps = (weight.abs().amax(1, keepdim=True).float() / 127).clamp(min=1e-20).to(weight.dtype)
        self.weight = nn.Parameter(
            (weight.float() / steps).round().clamp(-127, 127).to(torch.int8), requires_grad=False
        )
        self.register_buffer("steps", steps, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self.weight, self.steps, self.bias)


class _Product(torch.autograd.Function):
    """Autograd by itself would keep each widened weight until the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, steps: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight, steps)
        return functional.linear(x, weight * steps, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight, steps = context.saved_tensors
        return gradient @ (weight * steps), None, None, None
