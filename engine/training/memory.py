"""Planning a step's memory beforehand: Windows does not report a full card, it spills into RAM and crawls."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from .batch import Batch
from .optimizers import STATE_BYTES
from .step import Trainer

HEADROOM = 1 << 29  # kernels' workspaces and fragmentation
_PROBES = (16, 32)  # sides of latents


class Activations(NamedTuple):
    """Bytes that one image's forward pass keeps for the backward pass."""

    outside: float  # of all blocks
    kept: np.ndarray  # by each block
    inputs: np.ndarray  # of each block: all that it keeps when it is checkpointed

    def peak(self, images: int, checkpointed: list[int]) -> int:
        saved = (self.kept - self.inputs)[checkpointed].sum()
        return int(images * (self.outside + self.kept.sum() - saved + self.kept.max() * (1 + bool(checkpointed))))


class MemoryPlan(NamedTuple):
    images: int  # in one pass
    checkpointed: list[int]  # among the model's blocks
    needed: int  # bytes, beyond what is on the card already


def count_activations(trainer: Trainer, like: Batch, area: int) -> Activations:
    """Counted in two small passes, and extended to `area` latent pixels. Attention keeps no square matrix."""
    small, large = (_count(trainer, like.stand_in((1, side, side))) for side in _PROBES)
    kept, inputs = small + (large - small) * (area - _PROBES[0] ** 2) / (_PROBES[1] ** 2 - _PROBES[0] ** 2)
    return Activations(kept[-1], kept[:-1], inputs[:-1])


def plan_memory(trainer: Trainer, activations: Activations, free: int) -> MemoryPlan:
    """First split the batch, which costs next to nothing. Then checkpoint blocks, those that save most first."""
    settings = trainer.settings
    weights = sum(parameter.numel() for parameter in trainer.adapter.leaves)
    made = any(optimizer.state[parameter] for optimizer, parameter in trainer.updater.owners.values())
    fixed = HEADROOM + trainer.adapter.passing_bytes + (0 if made else weights * STATE_BYTES[settings.optimizer])
    order = np.argsort(activations.inputs - activations.kept, kind="stable").tolist()
    counts = {None: range(len(order) + 1), True: [len(order)], False: [0]}[settings.gradient_checkpointing]
    fewest = settings.batch_size if settings.fused_backward else 1  # it updates in every pass
    choices = [(images, counts[0]) for images in range(settings.batch_size, fewest, -1)]
    for images, count in [*choices, *((fewest, count) for count in counts)]:
        plan = MemoryPlan(images, order[:count], fixed + activations.peak(images, order[:count]))
        if plan.needed <= free:
            break
    return plan


def checkpoint_block(block: nn.Module) -> None:
    block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def _count(trainer: Trainer, batch: Batch) -> np.ndarray:
    """[kept or inputs, block], with what lies outside the blocks last."""
    blocks, place = trainer.model.blocks(), [-1]
    sizes = np.zeros((2, len(blocks) + 1))
    networks = nn.ModuleList([trainer.model.denoiser, *trainer.model.text_encoders.values()])
    seen: dict[StorageWeakRef, Tensor] = {
        StorageWeakRef(t.untyped_storage()): t
        for t in (*networks.parameters(), *networks.buffers(), *trainer.adapter.leaves)
    }

    given: dict[StorageWeakRef, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in seen:
            seen[storage] = tensor.detach()
            sizes[0, place[0]] += tensor.untyped_storage().nbytes()

    def enter(number: int, _: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        place[0] = number
        for tensor in filter(torch.is_tensor, (*arguments, *named.values())):
            if (storage := StorageWeakRef(tensor.untyped_storage())) not in given:  # such as the text, which all get
                given[storage] = tensor.detach()
                sizes[1, number] += tensor.untyped_storage().nbytes()

    with ExitStack() as hooks:
        for number, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(enter, number), with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(lambda *_: place.__setitem__(0, -1)))
        with trainer.adapter.bound(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
            trainer.loss(batch.to(trainer.hardware.device))
    return sizes
