"""All that adapters and blocks ask of a frozen layer, however it is stored and whatever frozen LoRA lies on it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .storage import QuantisedLinear


class Overlay(nn.Module):
    """One layer's part of a frozen LoRA. No file holds it, and it stays on the card when its block does not."""

    down: Tensor  # [rank, inputs, ...]
    up: Tensor  # [outputs, rank, ...], scaled by alpha / rank
    strength: Tensor  # one number, which all of the LoRA's layers share

    def __init__(self, down: Tensor, up: Tensor, strength: Tensor) -> None:
        super().__init__()
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("up", up, persistent=False)
        self.strength = strength

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(functional.linear(x, self.down) * self.strength, self.up)

    def weight_change(self) -> Tensor:
        return self.strength * self.up.flatten(1) @ self.down.flatten(1)


def lay_over(layer: nn.Module, overlay: Overlay) -> None:
    layer.overlay = overlay
    layer.register_forward_hook(_add_overlay)


def _add_overlay(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    (x,) = inputs
    overlay = layer.overlay
    if isinstance(layer, nn.Linear):
        return output + overlay(x)
    low = functional.conv2d(x, overlay.down, None, layer.stride, layer.padding)
    return output + functional.conv2d(low * overlay.strength, overlay.up)


def is_plain(layer: nn.Module) -> bool:
    """Whether its `weight` is all that it multiplies by."""
    return not (isinstance(layer, QuantisedLinear) or hasattr(layer, "overlay"))


def weight_shape(layer: Any) -> torch.Size:
    if isinstance(layer, nn.Linear):
        return torch.Size((layer.out_features, layer.in_features))
    return layer.weight.shape


def wide_weight(layer: Any, device: torch.device) -> Tensor:
    """What it multiplies by, wherever its block is held."""
    weight = layer.weight.to(device)
    if isinstance(layer, QuantisedLinear):
        weight = layer.storage.dequantise(weight, layer.scales.to(device))
    if hasattr(layer, "overlay"):
        weight = weight + layer.overlay.weight_change().view(weight.shape).to(device)
    return weight


def add_product(total: Tensor, layer: Any, weight: Tensor, rows: Tensor) -> None:
    """Add a linear layer's output, without its bias. `weight` is its own, from when its block was on the card."""
    if isinstance(layer, QuantisedLinear):
        total += layer.storage.forward(rows, weight, layer.scales)
    else:
        total.addmm_(rows, weight.T)
    if hasattr(layer, "overlay"):
        total += layer.overlay(rows)


def add_input_gradient(total: Tensor, layer: Any, weight: Tensor, gradient: Tensor) -> None:
    """The backward pass of `add_product`."""
    if isinstance(layer, QuantisedLinear):
        total += layer.storage.backward(gradient, weight, layer.scales)
    else:
        total.addmm_(gradient, weight)
    if hasattr(layer, "overlay"):
        overlay = layer.overlay
        total.addmm_(gradient @ overlay.up * overlay.strength, overlay.down)


def joined(layers: Sequence[Any]) -> nn.Linear:
    """One linear layer whose output is those of all, one after another."""
    first = layers[0]
    weight = torch.cat([layer.weight for layer in layers])
    if isinstance(first, QuantisedLinear):
        scales = torch.cat([layer.scales for layer in layers])
        whole: nn.Linear = QuantisedLinear(first.storage, weight, scales, first.in_features)
    else:
        whole = nn.Linear(first.in_features, len(weight), bias=False, device="meta")
        whole.weight = nn.Parameter(weight, requires_grad=False)
    if first.bias is not None:
        whole.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]), requires_grad=False)
    if any(hasattr(layer, "overlay") for layer in layers):
        lay_over(whole, _joined_overlay(layers))
    return whole


def _joined_overlay(layers: Sequence[Any]) -> Overlay:
    overlays = [layer.overlay for layer in layers if hasattr(layer, "overlay")]
    ups = []
    for layer in layers:
        if hasattr(layer, "overlay"):
            ups.append(layer.overlay.up)
        else:
            ups.append(overlays[0].up.new_zeros(layer.out_features, 0))
    down = torch.cat([overlay.down for overlay in overlays])
    return Overlay(down, torch.block_diag(*ups), overlays[0].strength)
