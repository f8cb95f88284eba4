"""Turning the plan's picks into batches, ahead of the steps that take them."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ahead import ahead
from ...captions.draw import Draw
from ...dataset.caption_set import CaptionSet, Picks
from ...dataset.images.buckets import Framing
from ...families.model import Conditioning, Model
from ...randomness import generator, uniform
from ...runs.job import TrainingJob
from ...settings import TrainSettings
from ..batch import Batch
from ..conditions import DrawnImage
from ..predictor import Predictor
from .latents import LatentCache, View
from .noise import shaped_noise
from .room import Room
from .text import encode_groups

_DEPTH = 4
_WINDOWS_WHEN_TIGHT = 4


class Share(NamedTuple):
    """What this process trains in one pass."""

    picks: Picks
    tokens: Tensor
    weight: float  # of each image in its step
    text: Conditioning


class StepBatches(NamedTuple):
    epoch: int
    batches: list[Batch]
    caption_lines: str  # of all processes; empty unless the captions are logged


_Planned = tuple[list[Share], str]


def steps(
    job: TrainingJob, cache: LatentCache, done: int, predictor: Predictor, encode: bool, room: Room | None = None
) -> Iterator[StepBatches]:
    """The steps from after `done` to the job's end. With `encode`, their text comes encoded."""
    settings = job.settings
    hardware = predictor.hardware
    planned = job.plan.batches(done * settings.accumulation)
    groups = (list(islice(planned, settings.accumulation)) for _ in range(done, job.last_step))

    def share_out(group: list[Picks]) -> _Planned:
        shares = []
        lines = []
        weight = 1 / sum(len(picks.rows) for picks in group)
        for picks in group:
            tokens, draws = tokenize(predictor.model, job.captions, picks)
            if settings.log_captions:
                lines += [draw.to_json() + "\n" for draw in draws()]
            for places in hardware.team.shares(len(tokens), settings.batch_size):
                if len(places):
                    shares.append(Share(picks.take(places), tokens[places], weight, {}))
                else:  # a process without an image must still take part, so it trains one that does not count
                    shares.append(Share(picks.take(slice(1)), tokens[:1], 0, {}))
        return shares, "".join(lines)

    def prepare_step(step: _Planned) -> StepBatches:
        shares, lines = step
        return StepBatches(
            shares[-1].picks.epoch, [prepare(job, cache, share).map(hardware.pinned) for share in shares], lines
        )

    window = hardware.text_window(predictor.model.text_window)
    shared = ahead(share_out, groups, 1, _DEPTH + window // (settings.accumulation * settings.batch_size))
    return ahead(prepare_step, _encoded(shared, predictor, window, room) if encode else shared, 1, _DEPTH)


def tokenize(model: Model, captions: CaptionSet, picks: Picks) -> tuple[Tensor, Callable[[], Iterator[Draw]]]:
    """With a way to read the captions, which costs more than their tokens."""
    draft = captions.draft(picks)
    draws = partial(captions.read, picks, draft)
    return model.tokenize(draws(), torch.from_numpy(captions.recipe.limit.tokens(draft)).long()), draws


def _encoded(planned: Iterator[_Planned], predictor: Predictor, window: int, room: Room | None) -> Iterator[_Planned]:
    """Captions are known ahead, so a frozen text encoder takes about `window` rows of their tokens at once."""
    for first in planned:
        windows = _WINDOWS_WHEN_TIGHT if room and room.is_tight else 1
        held = [first]
        rows = _rows(first)
        while rows < windows * window and (step := next(planned, None)):
            held.append(step)
            rows += _rows(step)
        tokens = [share.tokens for shares, _ in held for share in shares]
        at_once = math.ceil(sum(map(len, tokens)) / windows)
        texts = iter(encode_groups(predictor, tokens, at_once, room))
        for shares, lines in held:
            yield [share._replace(text=next(texts)) for share in shares], lines


def _rows(step: _Planned) -> int:
    return sum(share.tokens.shape[:2].numel() for share in step[0])


def prepare(job: TrainingJob, cache: LatentCache, share: Share) -> Batch:
    picks = share.picks
    drawn = zip(picks.rows, job.plan.framings_of(picks), job.captions.keys(picks), strict=True)
    images = [_drawn_image(job, cache, row, framing, key, share.weight) for row, framing, key in drawn]
    return Batch.of(images, share.tokens, share.text, job.settings)


def _drawn_image(
    job: TrainingJob, cache: LatentCache, row: int, framing: Framing, key: int, weight: float
) -> DrawnImage:
    example = job.captions.dataset.examples[row]
    picture = job.pictures[row]
    is_mirrored = uniform(key, "flip").item() < job.flip_chances[row]
    mean, deviation, mask = cache.read(View(row, framing, is_mirrored))
    posterior_noise, noise = generator(key, "noise").standard_normal((2, *mean.shape), np.float32)
    latents = mean + deviation * posterior_noise
    return DrawnImage(
        latents=latents,
        noise=shaped_noise(noise, latents, key, job.settings),
        weights=_mask_weights(mask, key, job.settings) * (example.loss_scale * weight),
        timestep_quantile=uniform(key, "time").item(),
        key=key,
        size=(picture.height, picture.width),
        framing=framing,
        example=example,
    )


def _mask_weights(mask: np.ndarray, key: int, settings: TrainSettings) -> np.ndarray:
    if not settings.masked_loss:
        return mask
    if uniform(key, "unmasked")[0] < settings.unmasked_probability:
        return np.ones_like(mask)
    mask = np.maximum(mask, np.float32(settings.unmasked_weight))
    if settings.normalise_masks:
        return mask / max(mask.mean(), 1e-6)
    return mask
