"""What a run trains."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from ..dataset.caption_set import CaptionSet
from ..dataset.checks.check import Check
from ..dataset.dataset import Example
from ..dataset.images.buckets import Framing
from ..dataset.images.loading import Picture
from ..dataset.length import describe_length
from ..dataset.plan import Plan
from ..dataset.trained_tags import count_trained_tags, triggers_of
from ..families.checkpoint import Checkpoint
from ..settings import TrainSettings
from ..settings.prompts import SamplePrompt
from .state import State


@dataclass(frozen=True)
class TrainingJob:
    """With every default resolved. The captions are a copy, so later edits do not reach it."""

    settings: TrainSettings
    checkpoint: Checkpoint
    checkpoint_digest: str
    captions: CaptionSet
    pictures: tuple[Picture, ...]
    last_step: int
    start: State | None = None  # another run's state that this one continues

    @cached_property
    def check(self) -> Check:
        return Check(self.captions, self.pictures, self.settings)

    @property
    def resolution(self) -> int:
        return self.settings.resolution

    @property
    def framings(self) -> Sequence[Framing]:
        return self.plan.framings[0]

    @cached_property
    def plan(self) -> Plan:
        return Plan.of(self.captions, self.pictures, self.settings)

    @property
    def first_step(self) -> int:
        return self.start.step if self.start else 0

    @cached_property
    def held_out(self) -> list[int]:
        """The rows of the validation images. They alone are in a job and never drawn."""
        return [row for row, example in enumerate(self.captions.dataset.examples) if not example.multiply]

    @cached_property
    def flip_chances(self) -> list[float]:
        return [self.settings.flip_p if e.flip_p is None else e.flip_p for e in self.captions.dataset.examples]

    @cached_property
    def sample_prompts(self) -> list[SamplePrompt]:
        if self.settings.prompts:
            return self.settings.prompts
        first = self._first_example
        if first.captioned_by_name and (triggers := triggers_of(self.captions)):
            return [SamplePrompt(", ".join(triggers))]
        alone = self.captions.only([first._replace(multiply=1)]).without_dropout()
        return [SamplePrompt(next(alone.preview()).caption)]

    @property
    def samples_a_file_name(self) -> bool:
        """Where there is nothing else to draw. People post their samples, so those must not name this prompt."""
        return self._first_example.captioned_by_name and not (self.settings.prompts or triggers_of(self.captions))

    @cached_property
    def _first_example(self) -> Example:
        examples = self.captions.dataset.examples
        return min(examples, key=lambda one: (one.caption.regularises, one.captioned_by_name, not one.multiply))

    @cached_property
    def trained_tags(self) -> Counter[str]:
        return count_trained_tags(self.captions, [picture.digest for picture in self.pictures])

    @property
    def memory_advice(self) -> str:
        """The settings that need less memory, with those first that change the result least."""
        settings = self.settings
        advice = []
        if settings.batch_size > 1 and settings.fused_backward:
            advice.append("batch_size 1")
        elif settings.batch_size > 1:
            advice.append(f"batch_size 1 with accumulation {settings.batch_size * settings.accumulation}")
        if settings.gradient_checkpointing is False:
            advice.append("gradient_checkpointing auto")
        if settings.base_8bit is False:
            advice.append("base_8bit auto")
        if settings.blocks_to_swap is not None:
            advice.append("blocks_to_swap left out")
        if settings.trains_base and not settings.fused_backward:
            advice.append("optimizer adafactor with fused_backward")
        if settings.ema_decay:
            advice.append("ema_decay 0")
        if settings.train_text_encoder:
            advice.append("train_text_encoder off")
        if "rank" in settings.adapter_spec.takes and settings.rank > 8:
            advice.append(f"rank {settings.rank // 2}")
        advice.append(f"resolution {max(self.resolution * 3 // 256 * 64, 64)}")
        listed = "; ".join(advice)
        return f"Close other programs that use the card, or start a new run with some of these: {listed}."

    def describe_length(self) -> str:
        return describe_length(self.plan, self.settings, self.last_step - self.first_step)

    def header(self) -> dict[str, Any]:
        return {
            "settings": asdict(self.settings),
            "recipe": self.captions.recipe.to_json(),
            "last_step": self.last_step,
            "examples": len(self.pictures),
            "start": self.start and str(self.start.folder),
            "checkpoint_digest": self.checkpoint_digest,
            "checkpoint": asdict(self.checkpoint),
        }
