"""All that training changes, which is what a state holds."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import nn

from ...settings.optimizers import OptimizerSpec
from ..machine.team import Team
from .average import Average
from .updaters import Updater


class Learner(NamedTuple):
    parameters: dict[str, nn.Parameter]
    average: Average
    updater: Updater
    optimizer_spec: OptimizerSpec
    team: Team

    def saved_weights(self) -> AbstractContextManager[None]:
        """Within this, the weights are those that a save would hold."""
        if self.optimizer_spec.averages:
            return self._optimizers_average()
        return self.average.applied()

    @contextmanager
    def _optimizers_average(self) -> Iterator[None]:
        optimizer: Any = next(iter(self.updater.owners.values()))[0]
        held = [weight.detach().to("cpu", copy=True) for weight in self.parameters.values()]
        optimizer.eval()
        try:
            yield
        finally:
            optimizer.train()
            for weight, values in zip(self.parameters.values(), held, strict=True):  # the way back is not exact
                weight.data.copy_(values)
