"""musubi-tuner's arguments. They are those of sd-scripts, with other models and a few other defaults."""

import re
from pathlib import PureWindowsPath

from ..errors import TagloomError
from .kohya import translate_kohya
from .translation import Translation

_NO_EFFECT = """
    flash_attn flash3 sage_attn cuda_* *_dtype use_32bit_attention use_pinned_memory_* block_swap_* disable_numpy_memmap
    model_version turbo_dit* num_timestep_buckets
"""
_FAMILIES = {"lora_zimage": "z_image", "lora_flux_2": "flux2", "lora_krea2": "krea2"}
_FILE_NAMES = {"z.?image": "z_image", "klein": "flux2", "krea.?2": "krea2"}
_OWN_SHIFTS = {"flux2": "flux2_shift", "krea2": "krea2_shift"}  # Tagloom's defaults for these models


def translate_musubi(recipe: Translation) -> None:
    module = recipe.word("network_module").removeprefix("musubi_tuner.")
    family = recipe.family = _family(recipe, module.removeprefix("networks."))
    if module:
        is_lora = module.removeprefix("networks.") in _FAMILIES
        recipe.source["network_module"] = "networks.lora" if is_lora else module
    recipe.assume("network_train_unet_only", True)
    recipe.ignore(_NO_EFFECT)
    recipe.rename({"dit": "pretrained_model_name_or_path"})
    recipe.copy("text_encoder", "text_encoder_file")
    recipe.require("guidance_scale", 1)
    recipe.assume("timestep_sampling", "sigma")
    recipe.assume("bucket_reso_steps", 16)
    if recipe.take("dataset_config"):
        recipe.assume("resolution", [960, 544])
    has_own_shift = recipe.word("timestep_sampling") == _OWN_SHIFTS.get(family)
    if has_own_shift:
        recipe.source["timestep_sampling"] = "sigmoid"
    translate_kohya(recipe)
    if has_own_shift:
        recipe.settings.pop("timestep_shift", None)
    recipe.copy_if_on(min_timestep="min_timestep", max_timestep="max_timestep")
    for name in ("min_bucket_side", "max_bucket_side"):  # its buckets have no such limits
        recipe.settings.pop(name, None)
    if family == "krea2" and recipe.settings["mode"] != "full":
        recipe.put("layers", "all", "network_module")


def _family(recipe: Translation, network: str) -> str:
    """The script that is started decides it there. The file tells only by its network or its model's name."""
    if network in _FAMILIES:
        return _FAMILIES[network]
    model = PureWindowsPath(recipe.word("dit")).name
    if not network.startswith("lora"):
        for pattern, family in _FILE_NAMES.items():
            if re.search(pattern, model):
                return family
    cause = f"a recipe of musubi-tuner for a model that Tagloom does not train or cannot tell ({network or model})"
    raise TagloomError(cause, "Pick one for Z-Image, FLUX.2 klein or Krea 2.")
