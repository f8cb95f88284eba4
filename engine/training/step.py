"""One training step. It takes plain tensors, returns one, and never waits for the device."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from .batch import Batch, Shape
from .optimizers.average import Average
from .optimizers.learner import Learner
from .optimizers.updaters import make_updater
from .placement.placement import Placement
from .predictor import Predictor

Replays = Mapping[Shape, Callable[[Batch], Tensor]]  # each stands in for `run_pass`


class Trainer:
    def __init__(self, predictor: Predictor, placement: Placement, seed: int) -> None:
        self.predictor = predictor
        self.placement = placement
        self.adapter = predictor.adapter
        settings = predictor.settings
        self.updater = make_updater(self.adapter, settings, predictor.hardware, seed, placement.sharded)
        self.average = Average(self.adapter.parameters, settings.ema_decay)
        self._team = predictor.hardware.team
        self.learner = Learner(self.adapter.parameters, self.average, self.updater, settings.optimizer_spec, self._team)
        self._has_one_pass = settings.accumulation * settings.global_batch == placement.images_at_once

    def step(self, batches: Sequence[Batch], number: int, replays: Replays | None = None) -> Tensor:
        """Train the `number`-th step, counting from 1. The loss stays on the device."""
        replays = replays or {}
        self.updater.begin(number)
        parts = [part for batch in batches for part in batch.split(self.placement.images_at_once)]
        first, *others = [replays.get(part.shape, self.run_pass)(part) for part in parts]
        if not self._updates_in_pass:
            self.updater.update()
        self.average.update(number)
        return self._team.all_reduce(sum(others, first))

    def run_pass(self, batch: Batch) -> Tensor:
        """Forward and backward. Where that is the whole step, the update follows here, to be replayed with it."""
        with self.adapter.bound():
            loss = self.predictor.loss(batch.to(self.predictor.hardware.device))
            # FSDP takes the mean of the processes' gradients, where their sum is wanted.
            self.updater.scaler.scale(loss * self._team.size if self.placement.sharded else loss).backward()
        if self._updates_in_pass:
            self.updater.update()
        return loss.detach()

    @property
    def _updates_in_pass(self) -> bool:
        return self._has_one_pass and self.updater.replayable
