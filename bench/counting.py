"""Real-size models on meta tensors, which have shapes and no data: passes can be counted without a GPU."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tagloom.engine.families.checkpoint import Checkpoint
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.batch import Batch
from tagloom.engine.training.machine.meta import fused_kernels
from tagloom.engine.training.predictor import Predictor


def blank_checkpoint(family: str, resolution: int, tiny: bool, **values: Any) -> tuple[Checkpoint, TrainSettings]:
    """Without files."""
    spec = FAMILIES[family]
    checkpoint = Checkpoint("", "", family, resolution, 0, spec.blank_configs(tiny))
    return checkpoint, spec.complete(TrainSettings(**values), resolution)


def meta_pass(predictor: Predictor, batch: Batch) -> None:
    """Forward and backward, without the update."""
    with fused_kernels(), predictor.adapter.bound():
        predictor.loss(batch).backward()


class Work(TorchDispatchMode):
    """Of the operators that do work on a device: views and allocations launch nothing."""

    operators = 0
    moved_bytes = 0  # read and written outside products and attention

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})  # one that read a value back would raise: meta tensors have none
        name = operator.overloadpacket.__name__
        if operator.is_view or re.search("_unsafe_view|empty", name):
            return result
        self.operators += 1
        if not re.search("mm|attention|convolution", name):
            self.moved_bytes += sum(tensor.nbytes for tensor in tree_leaves((args, result)) if torch.is_tensor(tensor))
        return result


def count_work(run: Callable[[], object]) -> Work:
    with fused_kernels(), Work() as work:
        run()
    return work
