"""The `ss_` metadata of a trained file, as the arguments that it was trained with."""

import json
from contextlib import suppress
from typing import Any

from ..dataset.formats.concepts import table, tables
from ..settings.optimizers import OPTIMIZERS
from ..settings.published import METADATA_KEY
from .kohya_network import ARGUMENT
from .own_settings import is_from_tagloom
from .translation import Translation

_RENAMED = {
    "batch_size_per_device": "train_batch_size",
    "debiased_estimation": "debiased_estimation_loss",
    "optimizer": "optimizer_type",
}
# What it says of the run's course and its files, and not of its settings.
_NO_EFFECT = """
    session_id training_*_at num_* epoch steps total_batch_size *_hash sd_model_name vae_name base_model_version
    sd_scripts_commit_hash tag_frequency bucket_info dataset_dirs reg_dataset_dirs datasets
"""
_OF_DATASETS = ("resolution", "enable_bucket", "min_bucket_reso", "max_bucket_reso", "batch_size_per_device")
_OF_SUBSETS = (
    *("shuffle_caption", "keep_tokens", "flip_aug", "color_aug", "random_crop", "enable_wildcard"),
    *("caption_prefix", "caption_suffix", "secondary_separator"),
)
_FAMILIES = ("sdxl", "flux2", "flux", "anima", "z_image", "krea2")


def from_metadata(recipe: Translation) -> None:
    stored = {key.removeprefix("ss_"): value for key, value in recipe.source.items() if key.startswith("ss_")}
    version = str(stored.get("base_model_version"))
    recipe.family = next((family for family in _FAMILIES if version.startswith(family)), "sd15")
    if METADATA_KEY in recipe.source:
        return
    datasets = tables(_parsed(stored.get("datasets")))
    subsets = [subset for dataset in datasets for subset in tables(dataset.get("subsets"))]
    stored |= _shared(recipe, datasets, _OF_DATASETS) | _shared(recipe, subsets, _OF_SUBSETS)
    recipe.source = {_RENAMED.get(key, key): value for key, value in stored.items()}
    recipe.spellings = {_RENAMED.get(key, key): f"ss_{key}" for key in stored}
    source = recipe.source
    for name, value in table(_parsed(source.pop("network_args", None))).items():
        source[ARGUMENT + name] = value
        recipe.spellings[ARGUMENT + name] = f"ss_{ARGUMENT}{name}"
    if "optimizer_type" in source:
        source["optimizer_type"], _, arguments = str(source["optimizer_type"]).partition("(")
        source["optimizer_args"] = arguments.removesuffix(")")
        recipe.spellings["optimizer_args"] = "ss_optimizer"
    if str(source.get("text_encoder_lr")).startswith("["):
        source["text_encoder_lr"] = _parsed(source["text_encoder_lr"]) or None
    if is_from_tagloom(recipe):
        _as_earlier_tagloom_meant(source)
    _count_all_cards(recipe)
    recipe.ignore(_NO_EFFECT)


def _shared(recipe: Translation, parts: list[dict[str, Any]], keys: tuple[str, ...]) -> dict[str, Any]:
    """The first part's values. One set of settings cannot follow parts that differ."""
    first = next(iter(parts), {})
    differing = [key for key in keys if any(part.get(key) != first.get(key) for part in parts)]
    recipe.refuse(*(_RENAMED.get(key, key) for key in differing))
    return {key: first[key] for key in keys if key in first}


def _as_earlier_tagloom_meant(source: dict[str, Any]) -> None:
    """Its files name only the optimizer's arguments that were typed, and count SD 2's layers as the hosts do."""
    if spec := OPTIMIZERS.get(source.get("optimizer_type", "")):
        usual = ",".join(f"{name}={value}" for name, value in spec.usual_options.items())
        source["optimizer_args"] = f"{usual},{source['optimizer_args']}"
    source.pop("v2", None)


def _count_all_cards(recipe: Translation) -> None:
    """A step on several cards is one of as many more batches."""
    with suppress(KeyError, ValueError, TypeError, ZeroDivisionError):
        batches = int(recipe.source["total_batch_size"]) // int(recipe.source["train_batch_size"])
        if batches > int(recipe.source.get("gradient_accumulation_steps", 1)):
            recipe.source["gradient_accumulation_steps"] = batches
            recipe.take("total_batch_size")


def _parsed(text: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(text)
    return None
