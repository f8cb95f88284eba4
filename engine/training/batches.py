"""Turning the plan's samples into batches, ahead of the steps that take them."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ahead import ahead
from ..dataset.caption_set import CaptionSet, Samples
from ..models.family import Conditioning
from ..randomness import generator, uniform
from ..runs.job import Job
from .batch import Batch
from .hardware import Hardware
from .latents import LatentCache

_DEPTH = 4
Encode = Callable[[Tensor], Conditioning]


class Captioned(NamedTuple):
    samples: Samples
    tokens: Tensor
    lines: str  # empty unless the captions are logged
    text: Conditioning


class Step(NamedTuple):
    epoch: int
    batches: list[Batch]
    caption_lines: str


def steps(job: Job, cache: LatentCache, done: int, hardware: Hardware, encode: Encode | None) -> Iterator[Step]:
    """The steps from after `done` to the job's end. With `encode`, their text comes encoded."""
    planned, size = job.plan.batches(done * job.settings.accumulation), job.settings.accumulation
    groups = (list(islice(planned, size)) for _ in range(done, job.last_step))

    def caption_step(group: list[Samples]) -> list[Captioned]:
        return [caption(job.captions, samples, job.settings.log_captions) for samples in group]

    def prepare_step(group: list[Captioned]) -> Step:
        images = sum(len(part.tokens) for part in group)
        batches = [prepare(job, cache, part, images).map(hardware.pinned) for part in group]
        return Step(group[-1].samples.epoch, batches, "".join(part.lines for part in group))

    captioned = ahead(caption_step, groups, 1, _DEPTH + hardware.text_window // (size * job.settings.batch_size))
    return ahead(prepare_step, _encoded(captioned, encode, hardware.text_window) if encode else captioned, 1, _DEPTH)


def caption(captions: CaptionSet, samples: Samples, log: bool = False) -> Captioned:
    draft = captions.draft(samples)
    lines = "".join(draw.to_json() + "\n" for draw in captions.read(samples, draft)) if log else ""
    return Captioned(samples, torch.from_numpy(captions.recipe.limit.tokens(draft)).long(), lines, {})


def _encoded(groups: Iterator[list[Captioned]], encode: Encode, window: int) -> Iterator[list[Captioned]]:
    """Captions are known ahead, so a frozen text encoder takes about `window` chunks of them at once."""
    for first in groups:
        held, chunks = [first], _chunks(first)
        while chunks < window and (group := next(groups, None)):
            held.append(group)
            chunks += _chunks(group)
        with torch.no_grad():
            text = encode(torch.cat([part.tokens for group in held for part in group]))
        sizes = [len(part.tokens) for group in held for part in group]
        pieces = zip(*(tensor.split(sizes) for tensor in text.values()), strict=True)
        for group in held:
            yield [part._replace(text=dict(zip(text, next(pieces), strict=True))) for part in group]


def _chunks(group: list[Captioned]) -> int:
    return sum(part.tokens.shape[:2].numel() for part in group)


def prepare(job: Job, cache: LatentCache, captioned: Captioned, images: int) -> Batch:
    """`images` counts those of the whole step."""
    samples, columns = captioned.samples, []
    keys = job.captions.keys(samples)
    for row, key, flip in zip(samples.rows, keys, uniform(keys, "flip").tolist(), strict=True):
        picture, framing = job.pictures[row], job.framings[row]
        mean, deviation, mask = cache.read((row, flip < job.flip_chances[row]))
        wobble, noise = generator(key, "noise").standard_normal((2, *mean.shape), np.float32)
        if offset := job.settings.noise_offset:  # Guttenberg, 2023
            noise = noise + offset * generator(key, "offset").standard_normal((len(noise), 1, 1), np.float32)
        weights = mask * (job.captions.dataset.examples[row].loss_scale / images)
        geometry = (picture.height, picture.width, framing.top, framing.left, framing.height, framing.width)
        columns.append((mean + deviation * wobble, noise, weights, uniform(key, "time")[0], geometry))
    tensors = (torch.from_numpy(np.array(column, np.float32)) for column in zip(*columns, strict=True))
    return Batch._make([*tensors, captioned.tokens, captioned.text])
