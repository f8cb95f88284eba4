"""A recipe: a seed and the steps that turn written captions into the captions of one epoch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

from ..errors import TagloomError
from ..settings.captions import SeedSettings
from .draft import Draft
from .dropout import CaptionDropout, TagDropout
from .limit import Limit
from .rules import TagRules
from .shuffle import Shuffle
from .stored_steps import EARLIER_STEPS, REVISION
from .variants import Variants


class DraftStep(Protocol):
    def apply(self, draft: Draft) -> None: ...


CaptionStep = DraftStep | TagDropout | Variants
S = TypeVar("S")

# Run folders store these names. The command line and the tab run the steps in this order.
STEPS: dict[str, Any] = {
    "caption_variants": Variants,
    "tag_rules": TagRules,
    "tag_dropout": TagDropout,
    "shuffle": Shuffle,
    "token_truncate": Limit,
    "caption_dropout": CaptionDropout,
}


def _name(step: CaptionStep) -> str:
    return next(name for name, kind in STEPS.items() if isinstance(step, kind))


@dataclass(frozen=True)
class CaptionRecipe:
    seed: int = 0
    steps: tuple[CaptionStep, ...] = ()
    spares_triggers: bool = True  # from tag dropout. Runs that were stored without this field did not

    @classmethod
    def from_settings(cls, values: Mapping[str, Any]) -> "CaptionRecipe":
        return cls(SeedSettings.pick(values).seed, tuple(step.pick(values) for step in STEPS.values()))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "CaptionRecipe":
        kinds: dict[str, Any] = STEPS | EARLIER_STEPS.get(stored["revision"], {})
        steps = tuple(kinds[step["step"]].pick(step) for step in stored["steps"])
        return cls(stored["seed"], steps, stored["spares_triggers"])

    def to_json(self) -> dict[str, Any]:
        steps: tuple[Any, ...] = self.steps
        earlier = [number for number, kinds in EARLIER_STEPS.items() for step in steps if type(step) in kinds.values()]
        return {
            "seed": self.seed,
            "revision": min(earlier, default=REVISION),
            "steps": [{"step": _name(step), **asdict(step)} for step in steps],
            "spares_triggers": self.spares_triggers,
        }

    def then(self, step: CaptionStep) -> "CaptionRecipe":
        """This recipe with one more step, as wiring a node adds it."""
        if isinstance(step, Shuffle) and self.find(Limit) is not None:
            raise TagloomError("A shuffle comes after Token Truncate, so the same tags would always be cut. Swap them.")
        if isinstance(step, Shuffle) and self.find(Shuffle) is not None:
            merged = (own.merged(step) if isinstance(own, Shuffle) else own for own in self.steps)
            return replace(self, steps=tuple(merged))
        if _name(step) in map(_name, self.steps) and not isinstance(step, TagRules):
            name = _name(step).replace("_", " ").title()
            raise TagloomError(f"These captions already went through {name}. Keep one.")
        return replace(self, steps=(*self.steps, step))

    def counted_by(self, tokenizer: str, room: int | None = None) -> "CaptionRecipe":
        """With its limit settled for a model: at max_tokens, else at `room`, else at what the model reads at once."""
        if self.limit.tokenizer not in (None, tokenizer):
            raise TagloomError(
                f"This model reads {tokenizer} tokens, not {self.limit.tokenizer}", "Set tokenizer to auto."
            )
        limit = Limit.pick(asdict(self.limit) | {"tokenizer": tokenizer, "max_tokens": self.limit.max_tokens or room})
        limit = replace(limit, max_tokens=limit.room)
        steps = self.steps if self.find(Limit) else (*self.steps, limit)
        return replace(self, steps=tuple(limit if isinstance(step, Limit) else step for step in steps))

    def find(self, kind: type[S]) -> S | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    @cached_property
    def variants(self) -> Variants:
        return self.find(Variants) or Variants()

    @cached_property
    def rules(self) -> tuple[TagRules, ...]:
        return tuple(step for step in self.steps if isinstance(step, TagRules))

    @cached_property
    def shuffle(self) -> Shuffle:
        return self.find(Shuffle) or Shuffle(weighted_shuffle=False)

    @cached_property
    def limit(self) -> Limit:
        return self.find(Limit) or Limit()

    @cached_property
    def _draft_steps(self) -> list[DraftStep | TagDropout]:
        """Wired or not, the limits hold, and dataset files can ask for a shuffle and for dropout."""
        steps = [step for step in self.steps if not isinstance(step, Variants | CaptionDropout)]
        if self.limit not in steps:
            steps.append(self.limit)
        for kind, unwired in ((TagDropout, TagDropout()), (Shuffle, self.shuffle)):
            if not self.find(kind):
                steps.insert(steps.index(self.limit), unwired)
        if steps[-1] != self.limit:  # a later step may have made the caption longer
            steps.append(replace(self.limit, balanced_order=False))
        # An empty caption is empty wherever its step is wired, so that step can come last.
        return [*steps, self.find(CaptionDropout) or CaptionDropout()]

    def room_needed(self, draft: Draft) -> int:
        """For a draft that has been through no step."""
        for rules in self.rules:
            rules.apply(draft)
        self.shuffle.mark_shuffled(draft)
        return self.limit.room_needed(draft)

    def apply(self, draft: Draft) -> None:
        for step in self._draft_steps:
            if isinstance(step, TagDropout):
                step.apply(draft, self.shuffle, self.spares_triggers)
            else:
                step.apply(draft)
