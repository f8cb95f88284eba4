"""The `ss_` metadata of a trained file, as the arguments that it was trained with."""

import json
from contextlib import suppress
from typing import Any

from ..dataset.formats.concepts import table, tables
from .kohya_network import ARGUMENT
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
_OF_SUBSETS = ("shuffle_caption", "keep_tokens", "flip_aug", "color_aug", "random_crop", "enable_wildcard")


def from_metadata(recipe: Translation) -> None:
    stored = {key.removeprefix("ss_"): value for key, value in recipe.source.items() if key.startswith("ss_")}
    dataset = next(iter(tables(_parsed(stored.get("datasets")))), {})
    subset = next(iter(tables(dataset.get("subsets"))), {})
    stored |= {key: dataset[key] for key in _OF_DATASETS if key in dataset}
    stored |= {key: subset[key] for key in _OF_SUBSETS if key in subset}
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
    version = str(source.get("base_model_version"))
    recipe.family = next(
        (family for family in ("sdxl", "flux2", "flux", "anima", "z_image", "krea2") if version.startswith(family)),
        "sd15",
    )
    recipe.ignore(_NO_EFFECT)


def _parsed(text: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(text)
    return None
