"""All that training changes, which is what a state holds."""

from contextlib import AbstractContextManager
from typing import NamedTuple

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
        return self.average.applied()
