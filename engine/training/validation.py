"""The loss on held-out images. Their noise, timesteps and captions never change, so only the weights move it."""

from collections.abc import Callable

import numpy as np
import torch

from ..dataset.caption_set import Samples
from ..runs.job import Job
from .batches import Share, prepare, tokenize
from .latents import LatentCache
from .step import Trainer

LEVELS = (0.125, 0.375, 0.625, 0.875)


def validation_loss(trainer: Trainer, job: Job, cache: LatentCache, stopping: Callable[[], bool]) -> float | None:
    """None once `stopping`."""
    captions, losses, rows = job.captions.without_dropout(), [], job.held_out
    held = captions.only(captions.dataset.examples[row] for row in rows)
    tokens, _ = tokenize(trainer.model, held, held.once())
    window = -(-trainer.hardware.text_window(trainer.model.text_window) // tokens.shape[1])
    with trainer.evaluating():
        for start in range(0, len(rows), window):
            text = trainer.encode(tokens[start : start + window])
            for place, row in enumerate(rows[start : start + window]):
                if stopping():
                    return None
                own, samples = (
                    {name: tensor[place, None] for name, tensor in text.items()},
                    Samples(0, np.array([row]), np.array([0])),
                )
                batch = prepare(job, cache, Share(samples, tokens[:1], 1 / (len(rows) * len(LEVELS)), own))
                for level in LEVELS:
                    losses.append(
                        trainer.loss(batch._replace(levels=torch.tensor([level])).to(trainer.hardware.device))
                    )
    return torch.stack(losses).sum().item()
