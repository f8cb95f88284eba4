"""What the front ends of sd-scripts add to its arguments in their presets."""

import re

from ..errors import TagloomError
from .essentials import refuse_missing_essentials
from .kohya_network import ARGUMENT
from .translation import Translation

_DESCRIPTIONS = "name description notes source attribution is_builtin base_model project_name cross_attention"
_RENAMED = {
    "lr_scheduler_number": "lr_scheduler_num_cycles",
    "lr_power": "lr_scheduler_power",
    "vae_path": "vae",
}
_FAMILIES = {
    r"sd(1|15|1x)?": "sd15",
    r"sd2[01x]?": "sd2",
    r"sdxl|pony|illustrious|noobai": "sdxl",
    r"flux1?(dev)?": "flux",
    r"anima": "anima",
}
_ALGORITHMS = ("locon", "loha", "lokr")


def from_front_end(recipe: Translation) -> None:
    if recipe.path.suffix.lower() == ".toml":  # that is for sd-scripts itself, which knows none of these
        return
    source = recipe.source
    recipe.ignore(_DESCRIPTIONS)
    if (kind := recipe.word("training_type", "lora")) != "lora":
        raise TagloomError(f"its training_type is '{kind}'", "Of this front end's presets, pick one for a LoRA.")
    recipe.family = family_named(recipe, "model_type")
    recipe.rename(_RENAMED)
    recipe.copy("num_repeats", "repeats")
    if recipe.is_on("lr_warmup_ratio") and not recipe.is_on("lr_warmup_steps"):
        source.pop("lr_warmup_steps", None)
        recipe.rename({"lr_warmup_ratio": "lr_warmup_steps"})
    for key in ("min_snr_gamma", "ip_noise_gamma"):
        if not recipe.is_on(f"{key}_enabled", True) and key in source:
            source[key] = None
    if "is_builtin" in source:  # Ktiseos-Nyx Trainer's
        refuse_missing_essentials(recipe)
        recipe.assume("enable_bucket", True)
        if "max_resolution" not in source:
            recipe.assume("max_bucket_reso", 2048)
    _set_network(recipe)


def family_named(recipe: Translation, key: str) -> str | None:
    if not (name := re.sub(r"[\W_]", "", recipe.word(key))):
        return None
    for pattern, family in _FAMILIES.items():
        if re.fullmatch(pattern, name):
            return family
    cause = f"its {key} is '{recipe.take(key)}', which Tagloom does not train from such a recipe"
    raise TagloomError(cause, "Pick one for SD 1.5, SD 2, SDXL, FLUX.1 or Anima.")


def _set_network(recipe: Translation) -> None:
    if not (kind := recipe.word("lora_type")):
        return
    if kind in _ALGORITHMS:
        recipe.assume("network_module", "lycoris.kohya", "lora_type")
        recipe.assume(ARGUMENT + "algo", kind, "lora_type")
    else:
        recipe.assume("network_module", "networks.lora", "lora_type")
        recipe.require("lora_type", "lora")
    if kind == "lokr":
        recipe.rename({"factor": ARGUMENT + "factor"})
    recipe.ignore("factor")
