"""How many steps a run trains."""

import math

from ..errors import TagloomError
from ..settings import TrainSettings
from ..settings.presets import default_steps
from .plan import DEFAULT_RESOLUTION, Plan


def planned_steps(plan: Plan, settings: TrainSettings) -> int:
    lengths = []
    if settings.steps:
        lengths.append(settings.steps)
    if settings.epochs:
        lengths.append(steps_for_epochs(plan, settings, settings.epochs))
    if not lengths:
        lengths.append(default_steps(settings, plan.drawn_images, plan.images_in_batch()))
    if 0 in lengths:
        raise TagloomError("With these multiply values no image is drawn in so few epochs. Raise either.")
    return min(lengths)


def steps_for_epochs(plan: Plan, settings: TrainSettings, epochs: int) -> int:
    return math.ceil(plan.batches_for(epochs) / settings.accumulation)


def describe_length(plan: Plan, settings: TrainSettings, steps: int) -> str:
    epochs = steps * settings.accumulation / max(plan.batches_in(0), 1)
    epochs = round(epochs, 1) if epochs < 10 else round(epochs)
    kind = settings.adapter_spec.title.format_map(vars(settings))
    resolution = settings.resolution or DEFAULT_RESOLUTION
    text = f"{kind}: {steps} steps, about {epochs} epochs, at {resolution} px"
    text += f" and a learning rate of {settings.learning_rate:g}."
    if settings.validation_images:
        text += f" Images held out for validation: {settings.validation_images}."
    return text
