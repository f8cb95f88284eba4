"""A frozen product plus a low-rank one, for a pass without the compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...weights.frozen_layer import add_input_gradient, add_product


class Summed(torch.autograd.Function):
    """`layer.base(x) + layer.masked(x @ down.T) @ up.T`, where `x = prepare(*inputs)`.

    The small product is written first and the large one adds to it, forward and backward, so no kernel only adds.
    The backward pass prepares `x` again, so it is not kept.
    """

    @staticmethod
    def forward(
        context: Any,
        layer: Any,
        prepare: Callable[..., Tensor],
        weight: Tensor,
        down: Tensor,
        up: Tensor,
        *inputs: Tensor,
    ) -> Tensor:
        x = prepare(*inputs)
        rows = x.reshape(-1, x.shape[-1])
        low = layer.masked(rows @ down.T)
        base = context.base = layer.base
        context.masked = layer.masked
        context.prepare = prepare
        context.save_for_backward(weight, down, up, low, *inputs)
        if base.bias is None:
            y = low @ up.T
        else:
            y = torch.addmm(base.bias, low, up.T)
        add_product(y, base, weight, rows)
        # As torch's own linear layer does. A view would be compiled for apart, in the block that it enters.
        return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], y.shape[1]))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, down, up, low, *saved = context.saved_tensors
        wanted = context.needs_input_grad[-len(saved) :]
        inputs = [tensor.detach().requires_grad_(needed) for tensor, needed in zip(saved, wanted, strict=True)]
        with torch.enable_grad():
            x = context.prepare(*inputs)
        gradient = gradient.reshape(-1, gradient.shape[-1])
        of_low = context.masked(gradient @ up)
        of_down = of_low.T @ x.detach().reshape(-1, x.shape[-1])
        of_up = gradient.T @ low
        if not any(wanted):
            return None, None, None, of_down, of_up, *(None for _ in inputs)
        of_x = of_low @ down
        add_input_gradient(of_x, context.base, weight, gradient)
        of_x = of_x.view(x.shape)
        if x is inputs[0]:
            return None, None, None, of_down, of_up, of_x
        found = iter(torch.autograd.grad(x, [tensor for tensor in inputs if tensor.requires_grad], of_x))
        return None, None, None, of_down, of_up, *(next(found) if needed else None for needed in wanted)
