"""The loss on held-out images. Their noise, timesteps and captions never change, so only the weights move it."""

from collections.abc import Callable

import numpy as np
import torch

from ...dataset.caption_set import Picks
from ...runs.job import Job
from ..data.batches import Share, prepare, tokenize
from ..data.latents import LatentCache
from ..predictor import Predictor

QUANTILES = (0.125, 0.375, 0.625, 0.875)


def validation_loss(predictor: Predictor, job: Job, cache: LatentCache, stopping: Callable[[], bool]) -> float | None:
    """None once `stopping`."""
    captions = job.captions.without_dropout()
    rows = job.held_out
    losses = []
    held = captions.only(captions.dataset.examples[row] for row in rows)
    tokens, _ = tokenize(predictor.model, held, held.once())
    window = -(-predictor.hardware.text_window(predictor.model.text_window) // tokens.shape[1])
    with predictor.evaluating():
        for start in range(0, len(rows), window):
            text = predictor.encode(tokens[start : start + window])
            for place, row in enumerate(rows[start : start + window]):
                if stopping():
                    return None
                own = {name: tensor[place, None] for name, tensor in text.items()}
                picks = Picks(0, np.array([row]), np.array([0]))
                batch = prepare(job, cache, Share(picks, tokens[:1], 1 / (len(rows) * len(QUANTILES)), own))
                for quantile in QUANTILES:
                    at_time = batch._replace(timestep_quantiles=torch.tensor([quantile]))
                    losses.append(predictor.loss(at_time.to(predictor.hardware.device)))
    return torch.stack(losses).sum().item()
