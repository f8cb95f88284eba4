"""The TOML of LoRA Easy Training Scripts, as the arguments that its backend would give sd-scripts."""

from typing import Any

from ..dataset.formats.concepts import table, tables
from ..dataset.formats.subsets import gathered
from ..errors import TagloomError
from .translation import Translation

_NO_EFFECT = "easy_name save_toml* tag_occurrence tag_file_location run_name*"
_KINDS = ("args", "dataset_args")


def from_easy_scripts(recipe: Translation) -> None:
    content = recipe.source
    mode = content.pop("train_mode", None)
    if isinstance(mode, dict):
        mode = mode.get("train_mode")
    if str(mode or "lora").strip().lower() != "lora":
        raise TagloomError(f"its train_mode is '{mode}', which Tagloom does not train", "Pick a recipe for a LoRA.")
    source = recipe.source = _outside_arguments(content) | gathered(content, "dataset_args") | gathered(content, "args")
    recipe.ignore(_NO_EFFECT)
    recipe.rename({"batch_size": "train_batch_size", "warmup_ratio": "lr_warmup_steps"})
    if "warmup_ratio" in recipe.spellings.values():
        source["lr_warmup_steps"] = min(recipe.number("lr_warmup_steps"), 0.999)
    source.setdefault("network_module", _module(source))
    for key in ("network_args", "optimizer_args", "lr_scheduler_args"):
        if isinstance(source.get(key), dict):
            source[key] = [f"{name}={_as_text(value)}" for name, value in source[key].items() if value != ""]
    if tables(content.get("subsets")):
        recipe.assume("dataset_config", str(recipe.path), "subsets")
    _refuse_rates_of_zero(recipe, table(table(content.get("optimizer_args")).get("args")))


def _outside_arguments(content: dict[str, Any]) -> dict[str, Any]:
    """The program reads none of these. They stay in the account under their full names."""
    strays: dict[str, Any] = {}
    for name, section in content.items():
        if isinstance(section, dict):
            strays |= {f"{name}.{key}": value for key, value in section.items() if key not in _KINDS}
        elif name != "subsets":
            strays[f".{name}"] = section
    return strays


def _module(source: dict[str, Any]) -> str:
    arguments = table(source.get("network_args"))
    if "algo" in arguments:
        return "lycoris.kohya"
    if "unit" in arguments:
        return "networks.dylora"
    if "guidance_scale" in source:
        return "networks.lora_flux"
    return "networks.lora"


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    if value in ("true", "false"):
        return str(value).capitalize()
    return str(value)


def _refuse_rates_of_zero(recipe: Translation, written: dict[str, Any]) -> None:
    """The backend drops a 0 and so trains at learning_rate, which is hardly what its author meant."""
    if written.get("unet_lr") == 0:
        recipe.refuse("unet_lr")
    if written.get("text_encoder_lr") == 0 and not recipe.source.get("network_train_unet_only"):
        recipe.refuse("text_encoder_lr")
