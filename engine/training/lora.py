"""LoRA layers (Hu et al., 2021), and DoRA (Liu et al., 2024). Their weights are lent to them for each pass."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Lora(nn.Module):
    """A frozen layer plus `up(down(x))`. A fused layer holds several LoRAs, one for each equal part of its output."""

    down: Tensor  # [parts * rank, inputs, ...]
    up: Tensor  # [outputs, rank, ...], already scaled by alpha / rank
    magnitude: Tensor | None = None  # DoRA's, [1, inputs, ...]

    def __init__(self, base: nn.Linear | nn.Conv2d, parts: int) -> None:
        super().__init__()
        self.base, self.parts = base, parts
        self.like: Tensor = getattr(base, "steps", base.weight.data)[:0]  # of the type that it computes in
        self._diagonal = torch.eye(parts, dtype=self.like.dtype, device=self.like.device)[:, None, :, None]

    def _rescaled(self, x: Tensor) -> Tensor:
        """DoRA scales each column of the weight, which is the same as scaling the input. The norm has no gradient."""
        if self.magnitude is None:
            return x
        with torch.no_grad():
            weight = self.base.weight + (self.up.flatten(1) @ self.down.flatten(1)).view_as(self.base.weight)
            norms = column_norms(weight)
        # Half precision would round a factor near 1 to 1, but holds its distance from 1 well.
        return x.addcmul(x, (self.magnitude / norms - 1).to(x.dtype))


class LinearLora(Lora):
    def forward(self, x: Tensor) -> Tensor:
        rows, up = self._rescaled(x.flatten(0, -2)), self.up
        if self.parts > 1:
            up = (up.view(self.parts, -1, 1, up.shape[1]) * self._diagonal).view(len(up), -1)
        # One kernel multiplies and adds, and no second full-size tensor is made.
        return self.base(rows).addmm_(functional.linear(rows, self.down), up.T).unflatten(0, x.shape[:-1])


class ConvolutionLora(Lora):
    base: nn.Conv2d

    def forward(self, x: Tensor) -> Tensor:
        x = self._rescaled(x)
        low = functional.conv2d(x, self.down, None, self.base.stride, self.base.padding)
        return self.base(x).add_(functional.conv2d(low, self.up))


def column_norms(weight: Tensor) -> Tensor:
    """Along the input axis, as in the paper. That is the one form of DoRA that all the hosts read alike."""
    others = [0, *range(2, weight.dim())]
    return torch.linalg.vector_norm(weight, dim=others, keepdim=True, dtype=torch.float32).clamp(min=1e-12)
