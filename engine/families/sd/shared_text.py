"""Every block projects the same text to keys and values, so three products for each width serve them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class SharedText:
    """For adapted layers that offer `stacked_forward`. It gives each block its keys and values in place of the text."""

    def __init__(self, blocks: Sequence[Any]) -> None:
        self._groups: dict[int, list[Any]] = {}
        for block in blocks:
            self._groups.setdefault(block.attn2.to_k.base.out_features, []).extend(_text_layers(block))
        self._weights = {width: _stack_weights(layers) for width, layers in self._groups.items()}
        self._projected: dict[nn.Module, Tensor] = {}
        self._hooks = [block.register_forward_pre_hook(self._hand_over, with_kwargs=True) for block in blocks]

    @staticmethod
    def serves(blocks: Sequence[Any]) -> bool:
        return all(getattr(layer, "can_stack", False) for block in blocks for layer in _text_layers(block))

    def project(self, text: Tensor) -> None:
        for width, layers in self._groups.items():
            whole = layers[0].stacked_forward(layers, self._weights[width], text.flatten(0, 1))
            self._projected.update(zip(layers, whole.unflatten(1, text.shape[:2]).unbind(), strict=True))

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _hand_over(self, block: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, named | {"encoder_hidden_states": tuple(map(self._projected.pop, _text_layers(block)))}


def _text_layers(block: Any) -> tuple[nn.Module, nn.Module]:
    return block.attn2.to_k, block.attn2.to_v


def _stack_weights(layers: Sequence[Any]) -> Tensor:
    """The layers keep views of the stack, so nothing is held twice."""
    stack = torch.stack([layer.base.weight.data for layer in layers])
    for layer, weight in zip(layers, stack, strict=True):
        layer.base.weight.data = weight
    return stack
