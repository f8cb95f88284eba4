"""A recipe: a seed and the steps that turn written captions into the captions of one epoch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from ..errors import TagloomError
from ..settings import SeedSettings
from .draft import Draft
from .limit import Limit
from .shuffle import Shuffle


class Step(Protocol):
    def apply(self, draft: Draft) -> None: ...


# Run folders store these names. The command line and the tab run the steps in this order.
STEPS: dict[str, Any] = {"shuffle": Shuffle, "limit": Limit}


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    steps: tuple[Step, ...] = ()

    @classmethod
    def from_settings(cls, values: Mapping[str, Any]) -> "Recipe":
        return cls(SeedSettings.pick(values).seed, tuple(step.pick(values) for step in STEPS.values()))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Recipe":
        return cls(stored["seed"], tuple(STEPS[step["step"]].pick(step) for step in stored["steps"]))

    def to_json(self) -> dict[str, Any]:
        names = {kind: name for name, kind in STEPS.items()}
        steps: tuple[Any, ...] = self.steps
        return {"seed": self.seed, "steps": [{"step": names[type(step)], **asdict(step)} for step in steps]}

    def then(self, step: Step) -> "Recipe":
        """This recipe with one more step, as wiring a node adds it."""
        kinds = [type(earlier) for earlier in self.steps]
        if isinstance(step, Shuffle) and Limit in kinds:
            raise TagloomError("A shuffle comes after Token Truncate, so the same tags would always be cut. Swap them.")
        if isinstance(step, Limit) and Limit in kinds:
            raise TagloomError("These captions already went through Token Truncate. Keep one.")
        if isinstance(step, Shuffle) and Shuffle in kinds:
            return replace(self, steps=tuple(s.merged(step) if isinstance(s, Shuffle) else s for s in self.steps))
        return replace(self, steps=(*self.steps, step))

    @cached_property
    def shuffle(self) -> Shuffle:
        return next((step for step in self.steps if isinstance(step, Shuffle)), Shuffle(weighted_shuffle=False))

    @cached_property
    def limit(self) -> Limit:
        return next((step for step in self.steps if isinstance(step, Limit)), Limit())

    def apply(self, draft: Draft) -> None:
        steps = list(self.steps)
        # Wired or not, a dataset file can ask for a shuffle, and the limits hold.
        if self.shuffle not in steps:
            steps.insert(0, self.shuffle)
        if steps[-1] != self.limit:
            steps.append(self.limit)
        for step in steps:
            step.apply(draft)
