"""The steps at which a run leaves a state, a save or samples."""

from typing import NamedTuple

from ..dataset.plan import Plan
from ..settings import TrainSettings
from ..settings.training_groups import DEFAULT_INTERVAL


class Timetable(NamedTuple):
    settings: TrainSettings
    plan: Plan
    first_step: int
    last_step: int

    def has_save(self, step: int) -> bool:
        """Beside the result."""
        is_due = self._is_due(step, self.settings.save_every, self.settings.save_every_epochs)
        return is_due and self.first_step < step < self.last_step

    def has_state(self, step: int) -> bool:
        interval = self.settings.save_every or DEFAULT_INTERVAL
        return self._is_an_end(step) or self._is_due(step, interval, self.settings.save_every_epochs)

    def has_samples(self, step: int) -> bool:
        settings = self.settings
        if not settings.samples:
            return False
        if settings.sample_every or settings.sample_every_epochs:
            return self._is_an_end(step) or self._is_due(step, settings.sample_every, settings.sample_every_epochs)
        if settings.save_every_epochs:
            return self._is_an_end(step) or self.has_save(step)
        return self.has_state(step)

    def states_after(self, step: int) -> int:
        """At most, with the last one."""
        return self._count(step, self.settings.save_every or DEFAULT_INTERVAL)

    def models_after(self, step: int) -> int:
        """At most, with the result."""
        return self._count(step, self.settings.save_every)

    def _count(self, step: int, steps: int | None) -> int:
        count = 1
        if steps:
            count += (self.last_step - 1) // steps - step // steps
        if epochs := self.settings.save_every_epochs:
            batches = (self.last_step - 1 - step) * self.settings.accumulation
            count += batches // (epochs * max(self.plan.batches_in(0), 1))
        return count

    def _is_an_end(self, step: int) -> bool:
        return step in (self.first_step, self.last_step)

    def _is_due(self, step: int, steps: int | None, epochs: int | None) -> bool:
        if steps and step % steps == 0:
            return True
        if not (epochs and step):
            return False
        before, after = (self.plan.locate(done * self.settings.accumulation)[0] for done in (step - 1, step))
        return after // epochs > before // epochs
