"""The loss on held-out images. Their noise, timesteps and captions never change, so only the weights move it."""

from collections.abc import Callable

import numpy as np
import torch

from ..runs.job import Job
from .batches import caption, prepare
from .latents import LatentCache
from .step import Trainer

LEVELS = (0.125, 0.375, 0.625, 0.875)


def validation_loss(trainer: Trainer, job: Job, cache: LatentCache, stopping: Callable[[], bool]) -> float | None:
    """None once `stopping`."""
    captions, losses, rows = job.captions.without_dropout(), [], job.held_out
    held = caption(
        captions.only(captions.dataset.examples[row] for row in rows), captions.once().take(slice(len(rows)))
    )
    with trainer.evaluating():
        for start in range(0, len(rows), window := trainer.hardware.text_window):
            text = trainer.encode(held.tokens[start : start + window])
            for place, row in enumerate(rows[start : start + window]):
                if stopping():
                    return None
                own = {name: tensor[place, None] for name, tensor in text.items()}
                one = held._replace(samples=captions.once().take(np.array([row])), tokens=held.tokens[:1], text=own)
                batch = prepare(job, cache, one, len(rows) * len(LEVELS))
                for level in LEVELS:
                    losses.append(
                        trainer.loss(batch._replace(levels=torch.tensor([level])).to(trainer.hardware.device))
                    )
    return torch.stack(losses).sum().item()
