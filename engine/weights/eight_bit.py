"""A frozen linear layer in one byte for each weight, and the two ways of multiplying by it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..settings import TrainSettings
from .storage import Storage

_FEWEST_ROWS = 17  # that torch multiplies in 8 bits on a GPU
_MOST_PARTS = 4


class EightBit(Storage):
    """The weights are dequantised for each product, so any device runs it. It saves only memory."""

    bits = 8
    note = "The frozen weights are held in 8 bits."

    def is_wanted(self, settings: TrainSettings) -> bool | None:
        return settings.int8_products or settings.base_8bit

    def quantise(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Each row is rounded to 255 levels between its extremes."""
        limits = torch.finfo(weight.dtype)
        smallest_scale = max(1e-20, limits.tiny * limits.eps)
        extremes = weight.abs().amax(1, keepdim=True).float()
        scales = (extremes / 127).clamp(min=smallest_scale).to(weight.dtype)
        levels = (weight / scales.float()).round_().clamp_(-127, 127)
        return levels.to(torch.int8), scales

    def dequantise(self, packed: Tensor, scales: Tensor) -> Tensor:
        return packed * scales

    def backward(self, gradient: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        # In the other order, or the compiler would share the wide weight with the forward pass, and keep it.
        return gradient @ (scales * packed)

    def passing_bytes(self, weight: Tensor, rows: int, settings: TrainSettings) -> int:
        dequantised = super().passing_bytes(weight, rows, settings)
        if not settings.tries_int8_products:
            return dequantised
        sums = 4 * rows * max(weight.shape)
        return max(sums + weight.numel(), dequantised)  # some layers may still be dequantised


class Int8(EightBit):
    """The other side is rounded to 8 bits too, each row with its own scale. It changes the result."""

    def forward(self, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        if x.shape[0] < _FEWEST_ROWS:
            return super().forward(x, packed, scales)

        def multiply(part: Tensor) -> Tensor:
            rows, row_scales = quantise_rows(part)
            return (torch._int_mm(rows, packed.T) * row_scales).mul_(scales.T)

        return self._product(multiply, x, packed.shape[0])

    def backward(self, gradient: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        if gradient.shape[0] < _FEWEST_ROWS:
            return super().backward(gradient, packed, scales)
        by_columns = packed.T.contiguous().T  # the one layout that every card multiplies at full speed

        def multiply(part: Tensor) -> Tensor:
            rows, row_scales = quantise_rows(part * scales.T.float())
            return torch._int_mm(rows, by_columns) * row_scales

        return self._product(multiply, gradient, packed.shape[1])

    def _product(self, multiply: Callable[[Tensor], Tensor], rows: Tensor, width: int) -> Tensor:
        return multiply(rows).to(rows.dtype)


class Int8InParts(Int8):
    """The same result for a pass without the compiler, where each step of it would hold all rows in fp32."""

    def _product(self, multiply: Callable[[Tensor], Tensor], rows: Tensor, width: int) -> Tensor:
        parts = min(_MOST_PARTS, len(rows) // _FEWEST_ROWS)
        result = rows.new_empty(len(rows), width)
        for own, part in zip(result.tensor_split(parts), rows.tensor_split(parts), strict=True):
            own.copy_(multiply(part))
        return result


EIGHT_BIT = EightBit()
INT8 = Int8()
INT8_IN_PARTS = Int8InParts()


def quantise_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """Laid out by rows, as `_int_mm` wants them: a gradient may come transposed."""
    scales = values.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / 127
    return (values / scales).round_().to(torch.int8, memory_format=torch.contiguous_format), scales
