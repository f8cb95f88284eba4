"""One training step. It takes plain tensors, returns one, and never waits for the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..models.family import Conditioning, Model
from ..settings import TrainSettings
from .adapters import ADAPTERS
from .average import Average
from .batch import Batch, Shape
from .hardware import Hardware
from .objectives import make_objective
from .updaters import FusedUpdater, Updater, WholeUpdater


class Trainer:
    def __init__(self, model: Model, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        self.model, self.settings, self.hardware = model, settings, hardware
        self.objective = make_objective(model.schedule, settings, hardware.device)
        self.adapter = ADAPTERS[settings.mode](model, settings, hardware, seed)
        updater = FusedUpdater if settings.fused_backward else WholeUpdater
        self.updater: Updater = updater(self.adapter, settings, hardware, seed)
        self.average = Average(self.adapter.parameters, settings.ema_decay)
        self.images_at_once = settings.batch_size  # larger batches are split
        self.replays: dict[Shape, Callable[[Batch], Tensor]] = {}  # each stands in for `run_pass`

    def step(self, batches: Sequence[Batch], number: int) -> Tensor:
        """Train the `number`-th step, counting from 1. The loss stays on the device."""
        self.updater.begin(number)
        parts = [part for batch in batches for part in batch.split(self.images_at_once)]
        first, *others = [self.replays.get(part.shape, self.run_pass)(part) for part in parts]
        if not self._updates_in_pass:
            self.updater.update()
        self.average.update(number)
        return self.hardware.team.add(sum(others, first))

    def run_pass(self, batch: Batch) -> Tensor:
        """Forward and backward. Where that is the whole step, the update follows here, to be replayed with it."""
        with self.adapter.bound():
            loss = self.loss(batch.to(self.hardware.device))
            # FSDP takes the mean of the processes' gradients, where their sum is wanted.
            self.updater.scaler.scale(loss * self.hardware.team.size if self.adapter.sharded else loss).backward()
        if self._updates_in_pass:
            self.updater.update()
        return loss.detach()

    @property
    def _updates_in_pass(self) -> bool:
        one_pass = self.settings.accumulation * self.settings.global_batch == self.images_at_once
        return one_pass and self.updater.replayable

    def loss(self, batch: Batch) -> Tensor:
        task = self.objective.pose(batch.latents, batch.noise, batch.levels)
        prediction = self.predict(task.noisy, task.time, batch.text or self.encode(batch.tokens), batch.geometry)
        if self.settings.loss == "huber":  # doubled, so that small errors count as they do in mse
            errors = 2 * functional.huber_loss(
                prediction, task.target, reduction="none", delta=self.settings.huber_delta
            )
        else:
            errors = functional.mse_loss(prediction, task.target, reduction="none")
        return ((errors * batch.weights).flatten(1).mean(1) * task.weights).sum()

    def encode(self, tokens: Tensor) -> Conditioning:
        with self._autocast() if self.settings.train_text_encoder else nullcontext():
            return self.model.encode_text(tokens.to(self.hardware.device))

    def predict(self, noisy: Tensor, time: Tensor, text: Conditioning, geometry: Tensor) -> Tensor:
        with self._autocast():
            return self.model.predict(noisy.to(self.hardware.dtype), time, text, geometry).float()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """With the weights that a save would hold. Nothing within this changes the training."""
        with torch.no_grad(), self.average.applied(), self.adapter.bound():
            yield
        if self.adapter.sharded:  # some versions keep the outermost weights whole until a backward pass
            self.model.denoiser.reshard()

    def _autocast(self) -> AbstractContextManager[Any]:
        """Only where it is needed: a LoRA's frozen weights are in the compute type, and it would only add casts."""
        return (
            torch.autocast(self.hardware.device.type, self.hardware.dtype) if self.adapter.autocasts else nullcontext()
        )
