"""From what the user named to a dataset, whatever its format."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ...errors import TagloomError
from ...files import typed_path
from ...settings import DatasetSettings
from ...yaml_text import read_yaml
from ..dataset import Dataset
from ..join import regularised, with_even_folders
from .concepts import as_concepts, concept_subset, tables, toolkit_process, toolkit_subset, trained_concepts
from .folder import read_folder
from .index import Index
from .kohya import as_json_config, read_config, read_toml
from .lists import MAX_LIST_BYTES, read_list
from .reader import Reader


def _read_table(reader: Reader, path: str) -> None:
    text = reader.text(path, MAX_LIST_BYTES)
    is_json = path.lower().endswith(".json")
    if is_json and (config := as_json_config(path, text)):
        read_config(reader, path, config)
    elif is_json and (concepts := as_concepts(path, text)):
        subsets = map(concept_subset, trained_concepts(concepts))
        read_config(reader, path, {"datasets": [{"subsets": [subset]} for subset in subsets]})
    else:
        read_list(reader, path, text)


def _read_toolkit_job(reader: Reader, path: str) -> None:
    if not (datasets := tables(toolkit_process(read_yaml(path, reader.text(path))).get("datasets"))):
        raise TagloomError("not a dataset", _WANTED, path)
    read_config(reader, path, {"datasets": [{"subsets": list(map(toolkit_subset, datasets))}]})


_FILES: dict[str, Callable[[Reader, str], None]] = {
    ".toml": read_toml,
    **dict.fromkeys((".json", ".jsonl", ".csv", ".tsv"), _read_table),
    **dict.fromkeys((".yaml", ".yml"), _read_toolkit_job),
}
_WANTED = "Give the folder that holds your images, a kohya dataset TOML, or a JSON, JSONL or CSV list."


def read_dataset(settings: DatasetSettings) -> Dataset:
    dataset = _read(settings)
    if settings.regularisation_data:
        others = _read(replace(settings, data=settings.regularisation_data, regularisation_weight=1))
        dataset = regularised(dataset, others, settings.regularisation_weight)
    return with_even_folders(dataset) if settings.balance_folders else dataset


def _read(settings: DatasetSettings) -> Dataset:
    if not settings.data:
        raise TagloomError("No dataset is set", _WANTED)
    path = typed_path(settings.data)
    if not path.exists():
        raise TagloomError("no such folder or file", _WANTED, path)
    read = _FILES.get(path.suffix.lower())
    if path.is_dir():
        read = read_folder
    if not read:
        raise TagloomError("not a dataset", _WANTED, path)
    index = Index(str(path))
    if not (dataset := index.dataset(settings)):
        root = path if path.is_dir() else path.parent
        reader = Reader(settings, str(root), index.load("yaml"))
        with reader.collecting(str(path)):
            read(reader, str(path))
        index.keep(dataset := reader.dataset(), reader)
    if not dataset.examples and not dataset.errors:
        remedy = "Add jpg, png, webp or bmp files, or pick another dataset."
        raise TagloomError("no images found", "\n".join([remedy, *map(str, dataset.warnings[:10])]), path)
    source = replace(settings, data=str(path), regularisation_data=None)
    return replace(dataset, sources=(source,), skip_bad_files=settings.skip_bad_files)


def dataset_stamp(settings: DatasetSettings) -> str:
    """Changes when a caption or an image is edited, added or removed."""
    dataset = read_dataset(settings)
    digest = hashlib.sha256(ascii(dataset).encode())
    for example in dataset.examples:
        with suppress(OSError):
            status = os.stat(example.path)
            digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
    return digest.hexdigest()
