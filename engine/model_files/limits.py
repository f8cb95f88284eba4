"""What a model cannot do with the settings. Only a new run is refused for it: a stored one goes on as it began."""

from dataclasses import replace

from ..captions.limit import Limit
from ..captions.recipe import CaptionRecipe
from ..errors import TagloomError
from ..families.checkpoint import Checkpoint
from ..families.table import family_of, foreign_settings
from ..settings import SETTINGS, TrainSettings


def check_settings(checkpoint: Checkpoint, settings: TrainSettings) -> None:
    """Refuses those that this model would ignore."""
    family = family_of(checkpoint)
    for name in foreign_settings(family):
        if getattr(settings, name) not in (SETTINGS[name].default, False):
            raise TagloomError(f"{name} does not apply to {family.name} models", "Leave it at its default.")
    step = family.side_step
    if any(side % step for side in (*settings.other_resolutions, *settings.only_size, settings.bucket_step or step)):
        raise TagloomError(f"{family.title} takes multiples of {step} in more_resolutions, fixed_size and bucket_step.")
    family.check_settings(checkpoint, settings)


def with_token_limit(recipe: CaptionRecipe, checkpoint: Checkpoint) -> CaptionRecipe:
    """Takes a recipe that is counted by the model's tokenizer, and lowers its default for a model that reads less."""
    family = family_of(checkpoint)
    most = family.token_limit(checkpoint)
    wanted = recipe.limit.room
    if wanted <= most:
        return recipe
    if wanted != recipe.limit.most:
        cause = f"max_tokens cannot be '{wanted}': {family.title} {checkpoint.variant} reads {most} tokens"
        raise TagloomError(cause, "Lower it, or leave it out.")
    limit = replace(recipe.limit, max_tokens=most)
    return replace(recipe, steps=tuple(limit if isinstance(step, Limit) else step for step in recipe.steps))
