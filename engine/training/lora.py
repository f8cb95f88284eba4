"""LoRA layers (Hu et al., 2021)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..randomness import generator


class Lora(nn.Module):
    """A frozen layer plus `alpha / rank * up(down(x))`. The two factors stay fp32 and are cast for use."""

    def __init__(self, base: nn.Linear | nn.Conv2d, rank: int, alpha: float, seed: int, name: str) -> None:
        super().__init__()
        outputs, *inputs = base.weight.shape
        bound = base.weight[0].numel() ** -0.5  # Kaiming uniform, as in peft and kohya
        start = generator(seed, "lora", name).uniform(-bound, bound, (rank, *inputs))
        self.base, self.scale = base, alpha / rank
        self.down = nn.Parameter(torch.from_numpy(start).to(base.weight.device, torch.float32))
        self.up = nn.Parameter(self.down.new_zeros(outputs, rank, *[1] * (len(inputs) - 1)))


class LinearLora(Lora):
    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        low = functional.linear(rows, self.down.to(x.dtype))
        # One kernel multiplies, scales and adds, and no second full-size tensor is made.
        return self.base(rows).addmm_(low, self.up.to(x.dtype).T, alpha=self.scale).unflatten(0, x.shape[:-1])


class ConvolutionLora(Lora):
    base: nn.Conv2d

    def forward(self, x: Tensor) -> Tensor:
        low = functional.conv2d(x, self.down.to(x.dtype), None, self.base.stride, self.base.padding)
        return self.base(x).add_(functional.conv2d(low, self.up.to(x.dtype)), alpha=self.scale)


def attach_lora(targets: dict[str, tuple[nn.Module, str]], rank: int, alpha: float, seed: int) -> dict[str, Lora]:
    layers: dict[str, Lora] = {}
    for name, (network, path) in targets.items():
        parent, _, child = path.rpartition(".")
        base: Any = network.get_submodule(path)
        layers[name] = (LinearLora if isinstance(base, nn.Linear) else ConvolutionLora)(base, rank, alpha, seed, name)
        setattr(network.get_submodule(parent), child, layers[name])
    return layers
