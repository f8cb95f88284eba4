"""What a forward pass keeps for the backward pass, block by block."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from ..batch import Batch
from ..predictor import Predictor

_OUTSIDE = -1  # counts as one more block


class Activations(NamedTuple):
    """Bytes for one image."""

    outside: int  # of all blocks
    kept: np.ndarray  # by each block
    inputs: np.ndarray  # of each block: all that it keeps when it is checkpointed
    rows: np.ndarray  # not bytes: the tokens that each block multiplies

    def by_saving(self) -> list[int]:
        """The blocks, with those first whose checkpointing saves most."""
        return np.argsort(self.inputs - self.kept, kind="stable").tolist()

    def peak(self, images: int, checkpointed: Sequence[int]) -> int:
        held = self.outside + self.kept.sum() - (self.kept - self.inputs)[list(checkpointed)].sum()
        passing = self.kept.max()  # a block's gradients
        if checkpointed:
            passing += self.kept.max()  # and its activations, made again
        return int(images * (held + passing))


def count_activations(predictor: Predictor, batch: Batch) -> Activations:
    blocks = predictor.model.blocks()
    running = _OUTSIDE  # which block
    kept = np.zeros(len(blocks) + 1, np.int64)
    inputs = np.zeros(len(blocks), np.int64)
    rows = np.zeros(len(blocks), np.int64)
    networks = nn.ModuleList([predictor.model.denoiser, *predictor.model.text_encoders.values()])
    seen: dict[StorageWeakRef, Tensor] = {
        StorageWeakRef(t.untyped_storage()): t
        for t in (*networks.parameters(), *networks.buffers(), *predictor.adapter.leaves)
    }

    given: dict[StorageWeakRef, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in seen:
            seen[storage] = tensor.detach()
            kept[running] += tensor.untyped_storage().nbytes()

    def enter(number: int, _: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        nonlocal running
        running = number
        for tensor in filter(torch.is_tensor, (*arguments, *named.values())):
            if tensor.dim() == 3:
                rows[number] = max(int(rows[number]), tensor.shape[:2].numel())
            if (storage := StorageWeakRef(tensor.untyped_storage())) not in given:  # such as the text, which all get
                given[storage] = tensor.detach()
                inputs[number] += tensor.untyped_storage().nbytes()

    def leave(*_: Any) -> None:
        nonlocal running
        running = _OUTSIDE

    with ExitStack() as hooks:
        for number, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(enter, number), with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(leave))
        with predictor.adapter.bound(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
            predictor.loss(batch)
    return Activations(int(kept[_OUTSIDE]), kept[:-1], inputs, rows)
