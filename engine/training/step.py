"""The parts of a training step, which `Stepper` runs. They take plain tensors, and never wait for the device."""

from collections.abc import Sequence

from torch import Tensor

from .batch import Batch
from .optimizers.average import Average
from .optimizers.learner import Learner
from .optimizers.updaters import make_updater
from .predictor import Predictor


class Trainer:
    def __init__(self, predictor: Predictor, seed: int, sharded: bool = False) -> None:
        self.predictor = predictor
        self.adapter = predictor.adapter
        settings = predictor.settings
        self.updater = make_updater(self.adapter, settings, predictor.hardware, seed, sharded)
        self.average = Average(self.adapter.parameters, settings.ema_decay)
        self._team = predictor.hardware.team
        self._sharded = sharded
        self.learner = Learner(self.adapter.parameters, self.average, self.updater, settings.optimizer_spec, self._team)

    def run_pass(self, batch: Batch, updates: bool = False) -> Tensor:
        """Forward and backward. Where that is the whole step, the update can follow here, to be replayed with it."""
        with self.adapter.bound():
            loss = self.predictor.loss(batch.to(self.predictor.hardware.device))
            # FSDP takes the mean of the processes' gradients, where their sum is wanted.
            scaled = loss * self._team.size if self._sharded else loss
            self.updater.scaler.scale(scaled).backward()
        if updates:
            self.updater.update()
        return loss.detach()

    def finish(self, losses: Sequence[Tensor], number: int, updated: bool = False) -> Tensor:
        """After the step's last pass."""
        if not updated:
            self.updater.update()
        self.average.update(number)
        return self._team.all_reduce(sum(losses[1:], losses[0]))
