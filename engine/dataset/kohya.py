"""kohya's dataset TOML."""

import os
import sys
from contextlib import suppress
from typing import Any

from ..captions.caption import JOINER, Caption, clean, even, parse_caption, split_tags
from ..errors import Problem, TagloomError, blaming
from ..settings import Setting
from .folder import note_orphans
from .images import is_image
from .join import balanced
from .layers import Layer
from .lists import Row, full_path, locate, path_starts, read_rows
from .reader import TEXT, Reader

_KEYS = {
    setting.name: setting
    for setting in (
        Setting("num_repeats", float, 1, "", 0, 10_000),
        Setting("keep_tokens", int, 0, "", 0, 2000),
        *(Setting(name, float, 0, "", 0, 1) for name in ("caption_dropout_rate", "caption_tag_dropout_rate")),
        *(Setting(name, bool, False, "") for name in ("is_reg", "shuffle_caption", "flip_aug")),
        *(Setting(name, str, "", "") for name in ("image_dir", "metadata_file", "class_tokens", "caption_extension")),
        *(Setting(name, str, "", "") for name in ("caption_separator", "caption_prefix", "caption_suffix")),
    )
}
_OPTIONS = {
    "num_repeats": "multiply",
    "is_reg": "regularises",
    "shuffle_caption": "shuffle_tags",
    "caption_dropout_rate": "cond_dropout",
    "caption_tag_dropout_rate": "tag_dropout",
}
_ALWAYS_SO = {"enable_bucket": True, "keep_tokens_separator": "|||", "color_aug": False, "random_crop": False}
_OUR_SETTINGS = {"resolution": "resolution", "batch_size": "batch_size", "enable_wildcard": "wildcards and one_line"}


def read_toml(reader: Reader, path: str) -> None:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib  # here, so that a host without it can read every other format

    try:
        content = tomllib.loads(reader.text(path).replace("\xa0", " "))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        remedy = r"Put Windows paths in single quotes, like 'C:\pictures'."
        raise TagloomError(f"not valid TOML ({error})", remedy, path) from None
    with blaming(path):
        _honoured(reader, path, content, "general", "datasets")
        general = _honoured(reader, path, content.get("general", {}))
        for dataset in _tables(content, "datasets"):
            common, first = general | _honoured(reader, path, dataset, "subsets"), len(reader.examples)
            for subset in _tables(dataset, "subsets"):
                values = common | _honoured(reader, path, subset)
                with reader.collecting(path):
                    _read_subset(reader, path, values)
            reader.examples[first:] = balanced(reader.examples[first:])


def _tables(table: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(tables := table.get(key), list):
        raise TagloomError("not a dataset config", "It needs [[datasets]], and [[datasets.subsets]] with an image_dir.")
    return tables


def _honoured(reader: Reader, path: str, table: Any, *nested: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise TagloomError(f"expected a table, not {str(table)[:40]}", "Compare it with kohya's examples.")
    for key, value in table.items():
        if key not in (*_KEYS, *nested) and _ALWAYS_SO.get(key) != value:
            remedy = (
                f"Use Tagloom's setting {_OUR_SETTINGS[key]}." if key in _OUR_SETTINGS else "It has no effect here."
            )
            reader.warnings.append(Problem(f"{key} = {value!r} is not honoured", remedy, path, kind="unused_key"))
    return {key: _KEYS[key].parse(value) for key, value in table.items() if key in _KEYS}


def _read_subset(reader: Reader, path: str, values: dict[str, Any]) -> None:
    starts = path_starts(path)
    reader.separator = values.get("caption_separator", "").strip(",") or reader.settings.caption_separator
    options = {ours: values[theirs] for theirs, ours in _OPTIONS.items() if theirs in values}
    options |= {"flip_p": 0.5} if values.get("flip_aug") else {}
    options |= {"keep_tags": max(values["keep_tokens"] - 1, 0)} if "keep_tokens" in values else {}
    words = parse_caption(values["class_tokens"], reader.separator) if values.get("class_tokens") else None
    folder = _image_folder(reader, values["image_dir"], starts) if values.get("image_dir") else None
    if name := values.get("metadata_file"):
        if not (listed := locate(reader, name, starts)):
            raise TagloomError(f"the metadata_file {name!r} is not there", "Correct the path.")
        rows = read_rows(reader, listed, reader.errors, folder)
    elif folder:
        files = reader.disk.listing(folder)
        rows = [Row(os.path.join(folder, image), []) for image in filter(is_image, files.files)]
        note_orphans(reader, files, [os.path.basename(row.image) for row in rows])
        if not rows:
            reader.warnings.append(Problem("no images", "A subset's subfolders are not read.", folder, kind="empty"))
    else:
        raise TagloomError("a subset has no image_dir", "Add one.")
    suffix = "." + values.get("caption_extension", "").lstrip(".").lower()
    for image, layers in rows:
        with reader.collecting(image):
            folder, name = os.path.split(image)
            layers = layers or reader.sidecars(reader.disk.listing(folder), name, TEXT if suffix == "." else (suffix,))
            example = reader.listed(image, layers, [Layer(None, options)], words)
            caption = _affixed(example.caption, values.get("caption_prefix", ""), values.get("caption_suffix", ""))
            reader.examples.append(example._replace(caption=caption))


def _image_folder(reader: Reader, name: str, starts: list[str]) -> str:
    for start in starts:
        with suppress(TagloomError):
            return reader.disk.listing(full_path(start, name)).folder
    remedy = r"Correct it, and put Windows paths in single quotes, like 'C:\pictures'."
    raise TagloomError(f"the image_dir {name!r} is not there", remedy)


def _affixed(caption: Caption, prefix: str, suffix: str) -> Caption:
    """kohya joins these to the caption with a space, and only then splits it at commas."""
    if not (prefix or suffix):
        return caption
    pieces, weights = [caption.main, *caption.tags], [1.0, *caption.weights]
    *before, lead = f"{prefix} ".split(",")
    pieces[:1] = [*before, lead + caption.main]
    trail, *after = f" {suffix}".split(",")
    if caption.tail:
        caption = caption._replace(tail=JOINER.join(split_tags(f"{caption.tail} {suffix}")))
        trail, after = "", []
    pieces[-1:] = [pieces[-1] + trail, *after]
    pairs = zip(map(clean, pieces), [*even(len(before)), *weights, *even(len(after))], strict=True)
    (main, _), *tags = [(piece, weight) for piece, weight in pairs if piece] or [("", 1.0)]
    lines = tuple(_affixed(line, prefix, suffix) for line in caption.lines)
    return caption._replace(main=main, tags=tuple(t for t, _ in tags), weights=tuple(w for _, w in tags), lines=lines)
