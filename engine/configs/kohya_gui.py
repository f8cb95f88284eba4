"""The settings file of kohya_ss, as the arguments that it would give sd-scripts."""

import shlex
from typing import Any

from ..dataset.formats.concepts import is_on
from .kohya_network import ARGUMENT
from .translation import Translation

MARKS = (
    "LoRA_type",
    "max_resolution",
    "pretrained_model_name_or_path",
    "train_batch_size",
    "lr_scheduler",
    "network_dim",
)
_RENAMED = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "lora_network_weights": "network_weights",
    "image_folder": "train_data_dir",
    "create_buckets": "enable_bucket",
    "sdxl_checkbox": "sdxl",
    "flux1_cache_text_encoder_outputs": "cache_text_encoder_outputs",
    "LyCORIS_preset": ARGUMENT + "preset",
}
_NO_EFFECT = """
    model_list num_machines num_processes multi_gpu gpu_ids main_process_port extra_accelerate_launch_args batch_size
    *_metadata_filename create_caption generate_* full_path use_latent_files train_dir save_as_bool train_on_input unit
    constrain rescaled sd3_* flux1_* save_clip save_t5xxl epoch lr_warmup noise_offset_type LoRA_type
"""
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
    if is_on(source.get("flux1_checkbox")):
        recipe.family = "flux"
    if is_on(source.get("sd3_checkbox")):
        recipe.refuse("sd3_checkbox")
    if "LoRA_type" in source:
        _set_network(recipe)
    if not (is_on(source.get("max_train_epochs")) or is_on(source.get("max_train_steps"))):
        _set(recipe, "max_train_epochs", recipe.take("epoch"), "epoch")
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
