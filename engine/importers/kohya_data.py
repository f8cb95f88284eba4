"""What kohya's arguments and its dataset config say of images, buckets and captions."""

import math
from typing import Any

from ..dataset.formats.concepts import Subset, table
from ..dataset.formats.kohya import SUBSET_KEYS
from ..dataset.formats.lists import parse_json
from ..dataset.formats.subsets import read_subsets, shared_resolutions, subsets_of
from ..dataset.formats.toml_text import parse_toml
from ..families.table import FAMILIES
from ..files import read_text, typed_path
from .shared_keys import put_caption_extension, put_resolutions, whole_numbers
from .translation import Translation


def put_data(recipe: Translation) -> None:
    resolutions = []
    for key in ("train_data_dir", "in_json", "dataset_config"):
        recipe.copy(key, "data")
    given = []
    if recipe.other_data:
        given = read_subsets(typed_path(recipe.other_data))
    if given:  # it takes the place of the recipe's own dataset config
        recipe.put("data", recipe.other_data, "dataset_config")
        resolutions = _take_dataset_config(recipe, given)
    elif named := recipe.take("dataset_config"):
        if path := recipe.find(named, (".toml", ".json")):
            text = read_text(path)
            is_toml = path.suffix.lower() == ".toml"
            recipe.put("data", path, "dataset_config")
            if is_toml:
                content = parse_toml(str(path), text)
            else:
                content = parse_json(str(path), text, numbers_as_text=False)
            resolutions = _take_dataset_config(recipe, subsets_of(table(content)))
        else:  # its sizes and its batch size stay unknown
            recipe.refuse("dataset_config")
    elif recipe.take("reg_data_dir"):
        recipe.copy("reg_data_dir", "regularisation_data")
        recipe.copy("prior_loss_weight", "regularisation_weight")
    recipe.ignore("reg_data_dir prior_loss_weight")
    _put_buckets(recipe, resolutions)
    _put_captions(recipe)


def _take_dataset_config(recipe: Translation, subsets: list[Subset]) -> list[Any]:
    """Its keys win over the arguments. Those of single folders are left to the dataset's reader."""
    for key in {key for subset in subsets for key in subset} - {"resolutions", "cache_directory", *SUBSET_KEYS}:
        name = "train_batch_size" if key == "batch_size" else key
        values = [subset.get(key, recipe.source.get(name)) for subset in subsets]
        recipe.source[name] = next((value for value in values if value is not None), None)
        if key != "resolution" and values != values[:1] * len(values):
            recipe.refuse(name)
    if any(subset.get("is_reg") for subset in subsets) and not recipe.loses_its_data:
        recipe.copy("prior_loss_weight", "regularisation_weight")
    by_folder: dict[str, set[str]] = {}
    for subset in subsets:
        by_folder.setdefault(str(subset.get("image_dir")), set()).add(str(subset.get("resolution")))
    if len(set(map(frozenset, by_folder.values()))) > 1:  # every image takes turns at all of them
        recipe.refuse("resolution")
    sizes = [subset["resolution"] for subset in subsets if subset.get("resolution")]
    return sizes or shared_resolutions(subsets)


def _put_buckets(recipe: Translation, resolutions: list[Any]) -> None:
    written = recipe.take("resolution")
    sizes = [(found * 2)[:2] for one in resolutions or [written] if (found := whole_numbers(one))]
    has_buckets = recipe.is_on("enable_bucket")
    recipe.ignore("bucket_* m??_bucket_reso")
    if not sizes:
        if written:
            recipe.refuse("resolution")
        return
    put_resolutions(recipe, [math.isqrt(width * height) for width, height in sizes], "resolution")
    if not has_buckets:
        recipe.put("fixed_size", "x".join(str(side // 8 * 8) for side in sizes[0]), "resolution", "enable_bucket")
        return
    least = FAMILIES[recipe.family or "sd15"].side_step
    recipe.put("bucket_step", math.ceil(recipe.number("bucket_reso_steps", 64) / least) * least, "bucket_reso_steps")
    if recipe.is_on("bucket_no_upscale"):  # kohya then knows no limits
        recipe.put("upscale", False, "bucket_no_upscale")
    else:
        recipe.copy("min_bucket_reso", "min_bucket_side", min(256, *sizes[0]))
        recipe.copy("max_bucket_reso", "max_bucket_side", max(1024, *sizes[0]))


def _put_captions(recipe: Translation) -> None:
    recipe.put("shuffle_tags", recipe.is_on("shuffle_caption"), "shuffle_caption")
    if (kept := recipe.number("keep_tokens")) > 1:
        recipe.put("keep_tags", kept - 1, "keep_tokens")
    recipe.copy_if_on(caption_dropout="caption_dropout_rate", tag_dropout="caption_tag_dropout_rate")
    recipe.copy_if_on(wildcards="enable_wildcard", one_line="enable_wildcard")
    if recipe.is_on("flip_aug"):
        recipe.put("flip_p", 0.5, "flip_aug")
    put_caption_extension(recipe, recipe.take("caption_extension", ""), "caption_extension")
    if (separator := str(recipe.take("caption_separator", ","))).strip() != ",":
        recipe.put("caption_separator", separator, "caption_separator")
    recipe.require("keep_tokens_separator", "|||")
    recipe.require("token_warmup_min", 1)
    recipe.require("network_multiplier", 1)
    recipe.require("resize_interpolation", "lanczos", "area", "bicubic")
    recipe.ignore("max_token_length")
    if not recipe.is_flow:
        recipe.copy("max_token_length", "max_tokens", 75)
        recipe.put("truncate", "hard", "max_token_length")
