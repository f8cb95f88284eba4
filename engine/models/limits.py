"""What a model cannot do with the settings. Only a new run is refused for it: a stored one goes on as it began."""

from dataclasses import replace

from ..captions.limit import Limit
from ..captions.recipe import Recipe
from ..errors import TagloomError
from ..settings import SETTINGS, TrainSettings
from ..settings.captions import T5_TOKENS
from .assembly import parts_of
from .checkpoint import Checkpoint
from .flow.layout import PARTS, SCHNELL_TOKENS, check_precision
from .sd.prediction import check_zero_terminal_snr

_PART_FILES = ("text_encoder_file", "clip_file", "vae_file")
_ONLY_FOR_FLOW = ("base_8bit", "timestep_sampling", "timestep_shift")
_ONLY_FOR_SD = (
    "train_text_encoder",
    "clip_skip",
    "prediction",
    "zero_terminal_snr",
    "min_snr_gamma",
    "conv_rank",
    "dora",
)


def check_settings(checkpoint: Checkpoint, settings: TrainSettings) -> None:
    """Refuses those that this model would ignore."""
    flow = checkpoint.family in PARTS
    taken = {part.setting for part in parts_of(checkpoint).values()}
    unused = [name for name in _PART_FILES if name not in taken]
    unused += _ONLY_FOR_SD if flow else _ONLY_FOR_FLOW
    for name in unused:
        if getattr(settings, name) not in (SETTINGS[name].default, False):
            raise TagloomError(f"{name} does not apply to {checkpoint.family} models", "Leave it at its default.")
    _check_guidance(checkpoint, settings)
    if flow:
        _check_flow(settings)
    else:
        _check_sd(checkpoint, settings)


def with_token_limit(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """Takes a recipe that is counted by the model's tokenizer, and lowers T5's default limit for schnell."""
    wanted = recipe.limit.room
    if not checkpoint.schnell or wanted <= SCHNELL_TOKENS:
        return recipe
    if wanted != T5_TOKENS:
        cause = f"max_tokens cannot be '{wanted}': FLUX schnell reads {SCHNELL_TOKENS} tokens and an end marker"
        raise TagloomError(cause, "Lower it, or leave it out.")
    limit = replace(recipe.limit, max_tokens=SCHNELL_TOKENS)
    return replace(recipe, steps=tuple(limit if isinstance(step, Limit) else step for step in recipe.steps))


def _check_guidance(checkpoint: Checkpoint, settings: TrainSettings) -> None:
    if checkpoint.schnell and settings.sample_cfg not in (1, SETTINGS["sample_cfg"].default):
        raise TagloomError("sample_cfg does not apply to FLUX schnell, which draws without guidance", "Leave it out.")
    if settings.sample_negative and checkpoint.family == "flux":
        raise TagloomError("sample_negative does not apply to FLUX, which takes no negative prompt", "Leave it out.")


def _check_flow(settings: TrainSettings) -> None:
    if settings.resolution and (settings.resolution % 16 or settings.resolution < 128):
        raise TagloomError(f"resolution cannot be '{settings.resolution}'", "Use a multiple of 16, from 128 up.")
    check_precision(settings.precision == "fp16")


def _check_sd(checkpoint: Checkpoint, settings: TrainSettings) -> None:
    prediction = checkpoint.configs["scheduler"].get("prediction_type")
    if settings.prediction != "auto":
        prediction = settings.prediction
    if prediction or checkpoint.family != "sd2":  # an unmarked SD 2 tells only by its weights
        check_zero_terminal_snr(prediction or "epsilon", settings)
