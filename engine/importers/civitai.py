"""The training parameters that Civitai's trainer shows, as the arguments of the sd-scripts that it runs."""

from ..errors import TagloomError
from .essentials import refuse_missing_essentials
from .front_ends import family_named
from .kohya import translate_kohya
from .translation import Translation

_RENAMED = {
    "unetLR": "unet_lr",
    "textEncoderLR": "text_encoder_lr",
    "networkDim": "network_dim",
    "networkAlpha": "network_alpha",
    "optimizerType": "optimizer_type",
    "optimizerArgs": "optimizer_args",
    "lrScheduler": "lr_scheduler",
    "lrSchedulerNumCycles": "lr_scheduler_num_cycles",
    "maxTrainEpochs": "max_train_epochs",
    "targetSteps": "max_train_steps",
    "trainBatchSize": "train_batch_size",
    "enableBucket": "enable_bucket",
    "shuffleCaption": "shuffle_caption",
    "keepTokens": "keep_tokens",
    "clipSkip": "clip_skip",
    "flipAugmentation": "flip_aug",
    "minSnrGamma": "min_snr_gamma",
    "noiseOffset": "noise_offset",
}
_NO_EFFECT = "type mediaType staging highPriority baseModel baseModelType ecosystem samplePrompts negativePrompt"
# The site sets these by itself.
_OPTIMIZER_ARGUMENTS = {
    "adafactor": "scale_parameter=False relative_step=False warmup_init=False",
    "adamw8bit": "weight_decay=0.1",
    "prodigy": "weight_decay=0.5 decouple=True betas=0.9,0.99 use_bias_correction=False",
}
# The parameters do not hold these, and the site's values are not published.
_UNKNOWN = ("max_tokens", "truncate", "min_bucket_side", "max_bucket_side", "timestep_sampling", "timestep_shift")


def translate_civitai(recipe: Translation) -> None:
    if (engine := recipe.word("engine", "kohya")) != "kohya":
        cause = f"a recipe of Civitai's trainer for its engine '{engine}', which Tagloom does not read"
        raise TagloomError(cause, "Pick one whose engine is kohya.")
    recipe.ignore(_NO_EFFECT)
    recipe.rename(_RENAMED)
    recipe.spellings |= {key: written for written, key in _RENAMED.items() if key not in recipe.source}
    refuse_missing_essentials(recipe)
    recipe.family = family_named(recipe, "baseModelType")
    if not recipe.family:  # its SDXL starts at 1024 px
        recipe.family = "sdxl" if recipe.number("resolution") >= 1024 else "sd15"
    recipe.require("loraType", "lora")
    recipe.assume("network_module", "networks.lora")
    recipe.assume("enable_bucket", True)
    optimizer = recipe.word("optimizer_type")
    if recipe.family == "flux":
        recipe.assume("model_prediction_type", "raw")
        recipe.assume("guidance_scale", 1)
    if not (recipe.family == "flux" and optimizer == "adamw8bit"):
        recipe.assume("optimizer_args", _OPTIMIZER_ARGUMENTS.get(optimizer, ""))
    recipe.copy("numRepeats", "repeats")
    translate_kohya(recipe)
    for name in _UNKNOWN:
        recipe.settings.pop(name, None)
