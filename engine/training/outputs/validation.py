"""The loss on held-out images. Their noise, timesteps and captions never change, so only the weights move it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...dataset.caption_set import Picks
from ...runs.job import TrainingJob
from ..batch import Batch
from ..data.batches import Share, prepare, tokenize
from ..data.latents import LatentCache
from ..data.room import Room
from ..data.text import encode_each
from ..predictor import Predictor

QUANTILES = (0.125, 0.375, 0.625, 0.875)


def validation_loss(
    predictor: Predictor, job: TrainingJob, cache: LatentCache, stopping: Callable[[], bool], room: Room
) -> float | None:
    """None once `stopping`."""
    captions = job.captions.without_dropout()
    rows = job.held_out
    losses = []
    held = captions.only(captions.dataset.examples[row] for row in rows)
    tokens, _ = tokenize(predictor.model, held, held.once())
    with predictor.evaluating():
        for row, text in zip(rows, encode_each(predictor, tokens, room), strict=True):
            if stopping():
                return None
            picks = Picks(0, np.array([row]), np.array([0]))
            batch = prepare(job, cache, Share(picks, tokens[:1], 1 / (len(rows) * len(QUANTILES)), text))
            losses += room.between_steps(partial(_losses, predictor, batch))
    return torch.stack(losses).sum().item()


def _losses(predictor: Predictor, batch: Batch) -> list[Tensor]:
    at_times = (replace(batch, timestep_quantiles=torch.tensor([quantile])) for quantile in QUANTILES)
    return [predictor.loss(at_time.to(predictor.hardware.device)) for at_time in at_times]
