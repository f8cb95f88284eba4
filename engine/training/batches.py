"""Turning the plan's samples into the tensors that a step takes."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ahead import ahead
from ..dataset.caption_set import Samples
from ..randomness import generator, uniform
from ..runs.run import Job
from .latents import LatentCache

_DEPTH = 4


class Batch(NamedTuple):
    """Plain tensors with all the chance already in them: a step is a pure function of these and the weights."""

    latents: Tensor  # [batch, channels, height, width]
    noise: Tensor  # likewise
    levels: Tensor  # [batch], uniform in 0..1; the objective makes times of them
    tokens: Tensor  # [batch, chunks, 75]
    geometry: Tensor  # [batch, 6]
    loss_scales: Tensor  # [batch]

    def to(self, device: torch.device) -> "Batch":
        # Only CUDA copies from pinned memory, where not waiting is safe.
        return Batch(*(tensor.to(device, non_blocking=device.type == "cuda") for tensor in self))


class Prepared(NamedTuple):
    epoch: int
    batch: Batch
    caption_lines: str  # empty unless the captions are logged


def prepare(job: Job, cache: LatentCache, samples: Samples, pinned: bool) -> Prepared:
    captions = job.captions
    draft = captions.draft(samples)
    latents, noises, geometry = [], [], []
    keys, examples = draft.occasions.keys, [captions.dataset.examples[row] for row in samples.rows]
    mirrored = uniform(keys, "flip") < [example.flip_p for example in examples]
    for row, key, mirror in zip(samples.rows, keys, mirrored.tolist(), strict=True):
        mean, deviation = cache.read((row, mirror))
        wobble, noise = generator(key, "noise").standard_normal((2, *mean.shape), np.float32)
        picture, framing = job.pictures[row], job.framings[row]
        latents.append(mean + deviation * wobble)
        noises.append(noise)
        geometry.append((picture.height, picture.width, framing.top, framing.left, framing.height, framing.width))
    arrays = (
        np.stack(latents),
        np.stack(noises),
        uniform(keys, "time").astype(np.float32),
        captions.recipe.limit.tokens(draft).astype(np.int64),
        np.array(geometry, np.float32),
        np.array([example.loss_scale for example in examples], np.float32),
    )
    tensors = map(torch.from_numpy, arrays)
    draws = captions.read(samples, draft) if job.settings.log_captions else ()
    batch = Batch(*(tensor.pin_memory() if pinned else tensor for tensor in tensors))
    return Prepared(samples.epoch, batch, "".join(draw.to_json() + "\n" for draw in draws))


def batches(job: Job, cache: LatentCache, step: int, device: torch.device) -> Iterator[Prepared]:
    """The batches from after `step` steps to the job's end."""
    planned = islice(job.plan.batches(step), job.last_step - step)
    return ahead(lambda samples: prepare(job, cache, samples, device.type == "cuda"), planned, 1, _DEPTH)
