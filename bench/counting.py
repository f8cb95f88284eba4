"""Real-size models on meta tensors, which have shapes and no data: passes can be counted without a GPU."""

from typing import Any

from tagloom.engine.families.checkpoint import Checkpoint
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.batch import Batch
from tagloom.engine.training.machine.meta import fused_attention
from tagloom.engine.training.predictor import Predictor


def blank_checkpoint(family: str, resolution: int, tiny: bool, **values: Any) -> tuple[Checkpoint, TrainSettings]:
    """Without files."""
    spec = FAMILIES[family]
    checkpoint = Checkpoint("", "", family, resolution, 0, spec.blank_configs(tiny))
    return checkpoint, spec.complete(TrainSettings(**values), resolution)


def meta_pass(predictor: Predictor, batch: Batch) -> None:
    """Forward and backward, without the update."""
    with fused_attention(), predictor.adapter.bound():
        predictor.loss(batch).backward()
