"""The settings file of kohya_ss, as the arguments that it would give sd-scripts."""

import math
import shlex
from typing import Any

from ..dataset.formats.concepts import is_on
from .kohya_network import ARGUMENT, has_network
from .translation import Translation

_RENAMED = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "lora_network_weights": "network_weights",
    "image_folder": "train_data_dir",
    "create_buckets": "enable_bucket",
    "sdxl_checkbox": "sdxl",
    "flux1_cache_text_encoder_outputs": "cache_text_encoder_outputs",
    "stop_text_encoder_training_pct": "stop_text_encoder_training",
    "LyCORIS_preset": ARGUMENT + "preset",
}
_NO_EFFECT = """
    model_list num_machines num_processes multi_gpu gpu_ids main_process_port extra_accelerate_launch_args batch_size
    *_metadata_filename create_caption generate_* full_path use_latent_files train_dir save_as_bool train_on_input unit
    constrain rescaled sd3_* flux1_* save_clip save_t5xxl epoch lr_warmup noise_offset_type LoRA_type
    anima_* hunyuan_* lumina_*
"""
_OTHER_MODELS = ("sd3_checkbox", "anima_checkbox", "hunyuan_image_checkbox", "lumina_checkbox")
_SDXL_RATES = ("learning_rate_te1", "learning_rate_te2")
_DROPOUTS = ("rank_dropout", "module_dropout")
_LORA = (*_DROPOUTS, "loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio", "train_blocks")
_CONVOLUTIONS = ("conv_dim", "conv_alpha")
_LYCORIS = (*_CONVOLUTIONS, *_DROPOUTS, "use_tucker", "use_scalar", "dora_wd", "rank_dropout_scale", "train_norm")
# Each type's module and algorithm, and the fields that it passes on. The form holds the others too.
_TYPES: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "standard": ("networks.lora", "", _LORA),
    "flux1": ("networks.lora_flux", "", _LORA),
    "kohya locon": ("networks.lora", "", (*_LORA, *_CONVOLUTIONS)),
    "lycoris/locon": ("lycoris.kohya", "locon", _LYCORIS),
    "lycoris/loha": ("lycoris.kohya", "loha", _LYCORIS),
    "lycoris/lokr": ("lycoris.kohya", "lokr", (*_LYCORIS, "factor", "use_cp", "decompose_both")),
}


def as_arguments(recipe: Translation) -> None:
    source = recipe.source
    for written, key in _RENAMED.items():
        if written in source:
            _set(recipe, key, source.pop(written), written)
    if "enable_bucket" not in source:
        _set(recipe, "enable_bucket", True, "max_resolution")
    if recipe.is_on("flux1_checkbox"):
        recipe.family = "flux"
    recipe.refuse(*filter(recipe.is_on, _OTHER_MODELS))
    for key in ("num_processes", "num_machines"):  # each one multiplies the batch
        recipe.require(key, 0, 1)
    if "LoRA_type" in source:
        _set_network(recipe)
    if not (is_on(source.get("max_train_epochs")) or is_on(source.get("max_train_steps"))):
        _set(recipe, "max_train_epochs", recipe.take("epoch"), "epoch")
    if has_network(recipe):
        _set_network_rates(recipe)
    else:
        _set_text_encoder_training(recipe)
    if source.get("lr_scheduler_num_cycles") == "" and is_on(source.get("epoch")):
        source["lr_scheduler_num_cycles"] = source["epoch"]
    if not is_on(source.get("lr_warmup_steps")) and (percent := recipe.number("lr_warmup")):
        _set(recipe, "lr_warmup_steps", min(percent / 100, 0.999), "lr_warmup")
    is_multires = recipe.word("noise_offset_type") == "multires"
    for key in ("noise_offset", "noise_offset_random_strength") if is_multires else ("multires_noise_iterations",):
        _leave_out(recipe, key)
    _set_flags(recipe, str(recipe.take("additional_parameters", "")))
    recipe.ignore(_NO_EFFECT)


def _set(recipe: Translation, key: str, value: Any, written: str) -> None:
    recipe.source[key] = value
    recipe.spellings[key] = written


def _leave_out(recipe: Translation, key: str) -> None:
    """It stays in the account, as a key of no effect."""
    if key in recipe.source:
        recipe.source[key] = None


def _set_network(recipe: Translation) -> None:
    if (kind := recipe.word("LoRA_type")) not in _TYPES:
        recipe.refuse("LoRA_type")
    module, algorithm, fields = _TYPES.get(kind, _TYPES["standard"])
    _set(recipe, "network_module", module, "LoRA_type")
    if algorithm:
        _set(recipe, ARGUMENT + "algo", algorithm, "LoRA_type")
    else:
        _leave_out(recipe, ARGUMENT + "preset")
    for key in {"bypass_mode", *(key for _, _, own in _TYPES.values() for key in own)} & recipe.source.keys():
        if key in fields:
            _set(recipe, ARGUMENT + key, recipe.source.pop(key), key)
        else:
            _leave_out(recipe, key)


def _set_network_rates(recipe: Translation) -> None:
    """The LoRA tab reads an empty field as 0."""
    for key in ("unet_lr", "text_encoder_lr"):
        if key in recipe.source:
            recipe.source[key] = recipe.take(key, 0)


def _set_text_encoder_training(recipe: Translation) -> None:
    """The form holds the rates of both kinds of model. Only the fine-tuning tab has a switch."""
    is_sdxl = recipe.is_on("sdxl")
    for key in ("learning_rate_te",) if is_sdxl else _SDXL_RATES:
        _leave_out(recipe, key)
    if "train_text_encoder" in recipe.source or recipe.is_flow:
        return
    if is_sdxl:
        _set(recipe, "train_text_encoder", any(map(recipe.is_on, _SDXL_RATES)), _SDXL_RATES[0])
        return
    recipe.source.setdefault("learning_rate_te", None)  # it marks train_db.py's arguments
    _set_text_encoder_stop(recipe)


def _set_text_encoder_stop(recipe: Translation) -> None:
    """The form asks for a percentage of the run."""
    key = "stop_text_encoder_training"
    if (percent := recipe.number(key)) <= 0:
        return
    _leave_out(recipe, key)
    if percent >= 100:
        return
    epochs = recipe.number("max_train_epochs") * percent / 100
    if not epochs:
        steps = recipe.number("max_train_steps") or 1600
        recipe.source[key] = math.ceil(steps * percent / 100)
    else:  # part of an epoch is refused, since the dataset's size is unknown here
        recipe.put("text_encoder_epochs", epochs, key)


def _set_flags(recipe: Translation, text: str) -> None:
    try:
        words = shlex.split(text.replace("\\", "/"))
    except ValueError:
        words = [""]
    flags: dict[str, list[str]] = {}
    values = None
    for word in words:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            values = flags[name] = [value] if value else []
        elif values is None:
            recipe.refuse("additional_parameters")
        else:
            values.append(word)
    for name, given in flags.items():
        _set(recipe, name, " ".join(given) or True, name)
