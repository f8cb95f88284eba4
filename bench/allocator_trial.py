"""A plan tried by the rules of torch's allocator: the product loads and trains at real size on the simulated card."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tagloom.engine.families.checkpoint import Checkpoint
from tagloom.engine.families.model import Model
from tagloom.engine.families.table import open_model
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.tokenizers import CHUNK_TOKENS
from tagloom.engine.training.batch import Batch
from tagloom.engine.training.conditions import DrawnImage
from tagloom.engine.training.data.text import encode_each
from tagloom.engine.training.machine.hardware import Hardware
from tagloom.engine.training.machine.meta import fused_kernels
from tagloom.engine.training.placement.loading import load_predictor
from tagloom.engine.training.placement.placement import Placement
from tagloom.engine.training.placement.planner import Planned
from tagloom.engine.training.step import Trainer
from tagloom.engine.training.stepper import GraphRequest, Stepper
from tagloom.engine.training.tuning.record import Trial, TuningRecord, proof_name
from tagloom.engine.training.tuning.recorder import CudaRecorder
from tagloom.engine.weights.storage import quantised_layers

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulated_card import SimulatedCard, least_memory

BUCKETS = ((1216, 832), (1152, 896), (1024, 1024), (640, 1536), (1088, 960))  # no two of one area


def least_vram(checkpoint: Checkpoint, settings: TrainSettings, placement: Placement) -> int:
    """The fewest bytes with which nothing runs out, and so nothing is planned again."""
    with SimulatedCard(gigabytes=1000, hollow=True) as card, fused_kernels():
        _train(checkpoint, settings, placement)
    if card.faults:
        raise RuntimeError(card.faults[0])
    return least_memory(card.allocator.history)


def _train(checkpoint: Checkpoint, settings: TrainSettings, placement: Placement) -> None:
    model = open_model(checkpoint, settings)
    with patch.object(model, "read", _blank_weights):
        predictor, blocks = load_predictor(model, settings, Hardware(torch.device("cuda"), "bf16"), placement, seed=0)
    stepper = Stepper(Trainer(predictor, seed=0), blocks, Planned(placement), _refuse)
    int8_layers = tuple(quantised_layers(model.denoiser))  # without the compiler, they need most
    stepper.follow(replace(placement, prefetch=True, int8_layers=int8_layers))
    like = _batch(model, stepper)
    shapes = [like.shape._replace(height=height // 8, width=width // 8) for height, width in BUCKETS]
    if placement.graphs:
        proven = TuningRecord(trials={proof_name(settings, stepper.placement): Trial()})
        stepper.replay(GraphRequest(like, lambda _: shapes, CudaRecorder(), proven), 1)
    rounds = 2 if placement.graphs else 1  # a shape is recorded when it comes again
    for number, shape in enumerate(shapes * rounds, 1):
        stepper.step([like.stand_in(shape)], number)
    _batch(model, stepper)  # the next window of captions


def _batch(model: Model, stepper: Stepper) -> Batch:
    """Its caption is as long as any can be."""
    predictor = stepper.trainer.predictor
    draw: Any = SimpleNamespace(caption="tag, " * 240)
    tokens = model.tokenize([draw], torch.ones(1, 1, CHUNK_TOKENS, dtype=torch.int64))
    text = {}
    if not predictor.settings.train_text_encoder:
        window = tokens.repeat(model.text_window // tokens.shape[1], 1, 1)
        text = next(encode_each(predictor, window, stepper))
    return Batch.of([DrawnImage.blank(model, 64, 64)], tokens, text, predictor.settings)


def _blank_weights(_: str, expected: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    return ((name, torch.zeros(like.shape, dtype=torch.bfloat16)) for name, like in expected.items())


def _refuse(note: str) -> None:
    raise RuntimeError(note)
