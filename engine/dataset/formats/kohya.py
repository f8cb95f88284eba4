"""kohya's dataset config, in TOML or JSON, and those of the trainers that take after it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...errors import Problem, TagloomError, blaming
from ...settings import Setting
from ...settings.captions import suffixes_of
from ..images.loading import is_image
from ..join import balanced
from .disk import Listing
from .kohya_captions import as_kohya_reads
from .layers import Layer
from .lists import Row, full_path, locate, parse_json, path_starts, read_caption_table, read_rows
from .reader import Reader
from .side_files import is_side_folder, note_unread
from .subsets import OTHER_NAMES, in_kohyas_form, shared_resolutions, subsets_of
from .toml_text import parse_toml

Values = dict[str, Any]

_TEXTS = (
    *("image_dir", "metadata_file", "class_tokens", "caption_extension", "caption_prefix", "caption_suffix"),
    *("caption_separator", "keep_tokens_separator", "secondary_separator"),
)
SUBSET_KEYS = {
    setting.name: setting
    for setting in (
        Setting("num_repeats", float, 1, "", 0, 10_000),
        Setting("keep_tokens", int, 0, "", 0, 2000),
        *(Setting(name, float, 0, "", 0, 1) for name in ("caption_dropout_rate", "caption_tag_dropout_rate")),
        *(Setting(name, bool, False, "") for name in ("is_reg", "shuffle_caption", "flip_aug", "enable_wildcard")),
        *(Setting(name, str, "", "") for name in _TEXTS),
        Setting("include_subdirectories", bool, False, ""),  # these two are for other trainers' folders
        Setting("loss_weight", float, 1, "", 0, 1000),
    )
}
_OPTIONS = {
    "multiply": "num_repeats",
    "regularises": "is_reg",
    "shuffle_tags": "shuffle_caption",
    "cond_dropout": "caption_dropout_rate",
    "tag_dropout": "caption_tag_dropout_rate",
    "one_line": "enable_wildcard",
    "wildcards": "enable_wildcard",
    "loss_scale": "loss_weight",
}
_ALWAYS_SO = {
    "enable_bucket": True,
    "enable_ar_bucket": True,
    "bucket_no_upscale": False,
    "bucket_reso_steps": 64,
    "color_aug": False,
    "random_crop": False,
    "alpha_mask": False,
    "resize_interpolation": "lanczos",
    "caption_dropout_every_n_epochs": 0,
    "token_warmup_step": 0,
    "validation_split": 0,
    "network_multiplier": 1,
}
_ONLY_FOR_CACHES = ("cache_info", "cache_directory")
_OUR_SETTINGS = {
    "resolution": "resolution",
    "resolutions": "resolution",
    "batch_size": "batch_size",
    "enable_bucket": "fixed_size",
    "bucket_no_upscale": "upscale",
    "bucket_reso_steps": "bucket_step",
    "min_bucket_reso": "min_bucket_side",
    "max_bucket_reso": "max_bucket_side",
    "alpha_mask": "masked_loss",
    "validation_split": "validation_images",
    "caption_dropout_every_n_epochs": "caption_dropout",
}
_NEEDS = "It needs [[datasets]], and [[datasets.subsets]] with an image_dir."


def read_toml(reader: Reader, path: str) -> None:
    read_config(reader, path, parse_toml(path, reader.text(path)))


def as_json_config(path: str, text: str) -> Values | None:
    """None for a JSON file that is a list of images instead."""
    content = None
    if '"datasets"' in text:
        content = parse_json(path, text, numbers_as_text=False)
    if isinstance(content, dict) and isinstance(content.get("datasets"), list):
        return content
    return None


def read_config(reader: Reader, path: str, content: Values) -> None:
    with blaming(path):
        content = in_kohyas_form(content)
        if shared_resolutions(subsets_of(content)):  # training takes them from this file
            content = _without_resolutions(content)
        _honoured(reader, path, content, "general", "datasets")
        general = _honoured(reader, path, content.get("general", {}))
        for dataset in _tables(content, "datasets"):
            common = general | _honoured(reader, path, dataset, "subsets")
            is_flat = "subsets" not in dataset and _source(common)  # musubi-tuner's
            first = len(reader.examples)
            sources = set()
            for subset in [{}] if is_flat else _tables(dataset, "subsets"):
                values = common | _honoured(reader, path, subset)
                source = full_path(os.path.dirname(path), _source(values))
                if source in sources:
                    cause = f"one dataset names {_source(values)!r} twice, and as in kohya only the first counts"
                    reader.warnings.append(Problem(cause, "Remove the second.", path, kind="unused_key"))
                elif values.get("num_repeats", 1):
                    sources.add(source)
                    with reader.collecting(path):
                        _read_subset(reader, path, values)
                else:
                    cause = f"num_repeats is 0, so {_source(values)!r} is left out"
                    reader.warnings.append(Problem(cause, "To train it, raise that.", path, kind="no_repeats"))
            reader.examples[first:] = balanced(reader.examples[first:])


def _without_resolutions(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_resolutions(v) for key, v in value.items() if key not in ("resolution", "resolutions")}
    if isinstance(value, list):
        return list(map(_without_resolutions, value))
    return value


def _source(values: Values) -> str:
    return values.get("metadata_file") or values.get("image_dir", "")


def _tables(table: Values, key: str) -> list[Any]:
    if not isinstance(tables := table.get(key), list):
        raise TagloomError("not a dataset config of images", _NEEDS)
    return tables


def _honoured(reader: Reader, path: str, table: Any, *nested: str) -> Values:
    if not isinstance(table, dict):
        raise TagloomError(f"expected a table, not {str(table)[:40]}", "Compare it with kohya's examples.")
    values = {}
    for key, value in table.items():
        name = OTHER_NAMES.get(key, key)
        if value is None:  # JSON's null
            continue
        if name in SUBSET_KEYS:
            values[name] = SUBSET_KEYS[name].parse(value)
        elif key not in (*nested, *_ONLY_FOR_CACHES) and _ALWAYS_SO.get(key) != value:
            cause = f"{key} = {value!r} is not honoured"
            remedy = "Training goes on without it."
            if key in _OUR_SETTINGS:
                cause += " in a dataset"
                remedy = f"Tagloom's setting {_OUR_SETTINGS[key]} decides that. A recipe that names this file sets it."
            reader.warnings.append(Problem(cause, remedy, path, kind="unused_key"))
    return values


def _read_subset(reader: Reader, path: str, values: Values) -> None:
    separator = values.get("caption_separator", "")
    if separator and separator.strip() != ",":
        reader.separator = separator
    else:
        reader.separator = reader.settings.caption_separator
    starts = path_starts(path)
    folder = None
    if values.get("image_dir"):
        folder = _image_folder(reader, values["image_dir"], starts)
    if name := values.get("metadata_file"):
        if not (listed := locate(reader, name, starts)):
            raise TagloomError(f"the metadata_file {name!r} is not there", "Correct the path.")
        folders = [os.path.dirname(listed), *starts]
        if folder:
            folders.insert(0, folder)
        _read_images(reader, read_rows(reader, listed, reader.errors, folders), values)
    elif folder:
        first = len(reader.examples)
        for files in _listings(reader, folder, values.get("include_subdirectories", False)):
            images = list(filter(is_image, files.files))
            tables = files.find("captions", (".json",))[:1]
            described = {row.image: row.layers for table in tables for row in read_caption_table(reader, table)}
            paths = (os.path.join(files.folder, image) for image in images)
            _read_images(reader, [Row(image, described.get(image, [])) for image in paths], values)
            note_unread(reader, files, images)
        if first == len(reader.examples) and not images:
            reader.warnings.append(Problem("no images", "A subset's subfolders are not read.", folder, kind="empty"))
    else:
        raise TagloomError("a subset has no image_dir", "Add one.")


def _listings(reader: Reader, folder: str, with_subfolders: bool) -> Iterator[Listing]:
    yield (files := reader.disk.listing(folder))
    for name in files.folders if with_subfolders else ():
        if not (is_side_folder(name) or os.path.islink(below := os.path.join(folder, name))):
            yield from _listings(reader, below, True)


def _read_images(reader: Reader, rows: list[Row], values: Values) -> None:
    shared = [Layer(None, _options(reader, values))]
    suffixes = suffixes_of(values.get("caption_extension") or reader.settings.caption_extension)
    for image, layers in rows:
        with reader.collecting(image):
            folder, name = os.path.split(image)
            layers = layers or reader.sidecars(reader.disk.listing(folder), name, suffixes)
            if values.get("class_tokens") and not any(layer.caption for layer in layers):
                layers = [*layers, reader.text_layer(image, values["class_tokens"])]
            example = reader.listed(image, layers, shared)
            reader.examples.append(example._replace(caption=as_kohya_reads(reader, example.caption, layers, values)))


def _options(reader: Reader, values: Values) -> Values:
    options = {ours: values[theirs] for ours, theirs in _OPTIONS.items() if theirs in values}
    if "flip_aug" in values:
        options["flip_p"] = 0.5 if values["flip_aug"] else 0.0
    if "keep_tokens" in values:
        options["keep_tags"] = max(values["keep_tokens"] - 1, 0)
    if values.get("is_reg"):
        options["loss_scale"] = options.get("loss_scale", 1) * reader.settings.regularisation_weight
    return options


def _image_folder(reader: Reader, name: str, starts: list[str]) -> str:
    for start in starts:
        with suppress(TagloomError):
            return reader.disk.listing(full_path(start, name)).folder
    remedy = r"Correct it, and put Windows paths in single quotes, like 'C:\pictures'."
    raise TagloomError(f"the image_dir {name!r} is not there", remedy)
