"""Frozen blocks that wait in RAM, and are on the card only while they compute. Their weights never travel back."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_SLAB_BYTES = 1 << 28  # torch rounds pinned memory up to a power of two, so matrices share slabs of one
Slot = tuple[nn.Module, str]  # a layer, and the name of its matrix
Turn = tuple[nn.Module, str]  # a block, and "forward" or "backward"


checkpointed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def matrices_of(block: nn.Module) -> dict[Slot, Tensor]:
    """Biases and norms are small, and stay on the card."""
    named = (
        (layer, name, weight) for layer in block.modules() for name, weight in layer.named_parameters(recurse=False)
    )
    return {(layer, name): weight for layer, name, weight in named if weight.dim() > 1}


class _Delivery(NamedTuple):
    block: nn.Module
    weights: dict[Slot, Tensor]
    arrival: Any  # a CUDA event, where they travel on the second stream


class Swapper:
    """It holds the weights of at most two blocks on the card: one that computes, and the next."""

    def __init__(self, device: torch.device) -> None:
        self.prefetches = False
        self._device = device
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None
        self._homes: dict[nn.Module, dict[Slot, Tensor]] = {}
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._coming: _Delivery | None = None
        self._turn: Turn | None = None
        self._followers: dict[Turn | None, nn.Module] = {}  # as the last pass showed

    def take(self, block: nn.Module) -> None:
        """From now on it lives in RAM."""
        if block not in self._homes:
            self._homes[block] = matrices_of(block)
            for weight in self._homes[block].values():
                weight.data = self._pinned(weight.data)

    def run(self, block: nn.Module, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """Checkpointed, so the backward pass brings the weights again and repeats the forward pass."""
        if not torch.is_grad_enabled():  # `checkpoint` would enter no context
            with self._on_card(block, "forward"):
                return forward(*arguments, **named)

        def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
            return self._on_card(block, "forward"), self._on_card(block, "backward")

        return checkpointed(forward, *arguments, context_fn=contexts, **named)

    @contextmanager
    def _on_card(self, block: nn.Module, direction: str) -> Iterator[None]:
        self._followers[self._turn] = block
        self._turn = (block, direction)
        weights = self._receive(block)
        if self.prefetches and (follower := self._followers.get(self._turn)):
            self._coming = self._send(follower, self._stream)
        # New parameters, and not new data: autograd keeps the very objects for this block's backward pass.
        _install({slot: nn.Parameter(weight, requires_grad=False) for slot, weight in weights.items()})
        del weights
        try:
            yield
        finally:
            _install(self._homes[block])

    def _receive(self, block: nn.Module) -> dict[Slot, Tensor]:
        delivery = self._coming
        self._coming = None
        if delivery and delivery.arrival:  # even for another block: its memory must not be reused while it is written
            torch.cuda.current_stream().wait_event(delivery.arrival)
        if delivery and delivery.block is block:
            return delivery.weights
        del delivery
        return self._send(block, None).weights

    def _send(self, block: nn.Module, stream: Any) -> _Delivery:
        """The memory is the computing stream's, so torch may reuse it as soon as it is let go."""
        homes = self._homes[block]
        weights = {slot: torch.empty_like(home, device=self._device) for slot, home in homes.items()}
        if stream:
            stream.wait_stream(torch.cuda.current_stream())  # which may still be using that memory
        with torch.cuda.stream(stream) if stream else nullcontext():
            for slot, home in homes.items():
                weights[slot].copy_(home, non_blocking=self._device.type == "cuda")
        return _Delivery(block, weights, stream.record_event() if stream else None)

    def _pinned(self, weight: Tensor) -> Tensor:
        size = weight.numel() * weight.element_size()
        if self._device.type != "cuda" or size > _SLAB_BYTES:
            return weight.cpu()
        if size > len(self._slab):
            try:
                self._slab = torch.empty(_SLAB_BYTES, dtype=torch.uint8, pin_memory=True)
            except RuntimeError:  # Windows pins at most half of its RAM. The rest travels more slowly
                return weight.cpu()
        pinned = self._slab[:size].view(weight.dtype).view(weight.shape).copy_(weight)
        self._slab = self._slab[math.ceil(size / 512) * 512 :]
        return pinned


def _install(weights: Mapping[Slot, Any]) -> None:
    for (layer, name), weight in weights.items():
        layer._parameters[name] = weight
