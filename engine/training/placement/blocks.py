"""Making a loaded model's blocks run as a placement says. They can follow another one at any time between passes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ...families.model import Model
from ...families.parts.layers import uncompiled
from ...weights.eight_bit import INT8, INT8_IN_PARTS
from ...weights.storage import quantised_layers
from .compiling import compiled
from .packing import pack
from .placement import Placement
from .storages import STORAGES
from .swapping import Swapper, checkpointed

_ATTENTION_KERNELS = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")  # for what the preferred one cannot do


class Blocks:
    def __init__(self, model: Model, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._swapper = Swapper(device)
        self._swapped: tuple[int, ...] | None = None  # until the weights are first arranged
        self._channels_last = False

    def follow(self, placement: Placement) -> None:
        """A block that was swapped must stay so."""
        model = self._model
        model.share_work(not placement.swapped)
        if placement.swapped != self._swapped:
            self._arrange_weights(placement)
        self._swapper.prefetches = placement.prefetch
        if placement.channels_last != self._channels_last:
            self._channels_last = placement.channels_last
            _lay_out(model.denoiser, torch.channels_last if placement.channels_last else torch.contiguous_format)
        self._choose_products(placement)
        for number, block in enumerate(model.blocks()):
            forward = model.block_forward(block, compiled if placement.compiled else uncompiled)
            if placement.attention:
                forward = partial(_preferring, placement.attention, forward)
            if number in placement.swapped:
                forward = partial(self._swapper.run, block, forward)
            elif number in placement.checkpointed:
                forward = partial(checkpointed, forward)
            block.forward = forward

    def _choose_products(self, placement: Placement) -> None:
        if not placement.storage:
            return
        int8_layers = set(placement.int8_layers)
        int8 = INT8 if placement.compiled else INT8_IN_PARTS
        for path, layer in quantised_layers(self._model.denoiser).items():
            layer.storage = int8 if path in int8_layers else STORAGES[placement.storage]

    def _arrange_weights(self, placement: Placement) -> None:
        model = self._model
        self._swapper.take(block for number, block in enumerate(model.blocks()) if number in placement.swapped)
        if self._device.type == "cuda" and not placement.sharded:
            networks = nn.ModuleList([model.denoiser, *model.text_encoders.values()])
            weights = [weight for weight in networks.parameters() if weight.is_cuda and weight.dim() > 1]
            if not placement.swapped:  # `share_work` has stacked some, and uses the stack
                weights = [weight for weight in weights if weight.nbytes == weight.untyped_storage().nbytes()]
            pack(weights)
        self._swapper.reserve_buffers()
        self._swapped = placement.swapped


def _preferring(kernel: str, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    fallbacks = () if kernel == "MATH" else _ATTENTION_KERNELS  # it can do all, and a CPU would ignore the order
    order = [getattr(SDPBackend, name) for name in dict.fromkeys([kernel, *fallbacks])]
    with sdpa_kernel(order, set_priority=True):
        return forward(*arguments, **named)


def _lay_out(network: nn.Module, layout: torch.memory_format) -> None:
    """Each weight stays in its own memory, which is packed with others."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            laid_out = layer.weight.data.clone(memory_format=layout)
            layer.weight.data = layer.weight.data.as_strided(laid_out.shape, laid_out.stride()).copy_(laid_out)
