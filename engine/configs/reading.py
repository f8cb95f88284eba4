"""From a file of settings to settings, whichever trainer wrote it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..dataset.formats.concepts import table, toolkit_process
from ..dataset.formats.kohya import parse_toml
from ..dataset.formats.lists import parse_json
from ..errors import TagloomError, blaming
from ..files import read_text
from ..settings.config import parse_config
from ..weights.header import read_header
from ..yaml_text import read_yaml
from . import kohya_gui, onetrainer
from .ai_toolkit import translate_ai_toolkit
from .kohya import translate_kohya
from .kohya_metadata import from_metadata
from .translation import Imported, MayRead, Translation

SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".safetensors")
Translator = Callable[[Translation], None]


def read_recipe(path: Path, may_read: MayRead = bool) -> Imported:
    """`may_read` guards the other files that it names."""
    if path.suffix.lower() == ".safetensors":
        return _translated(_metadata(path), path, may_read, from_metadata, translate_kohya)
    text = read_text(path)
    if path.suffix.lower() == ".toml":
        return _translated(_arguments(parse_toml(str(path), text), path), path, may_read, translate_kohya)
    is_json = path.suffix.lower() == ".json"
    content = table(parse_json(str(path), text, numbers_as_text=False)) if is_json else read_yaml(str(path), text)
    if toolkit_process(content):
        return _translated(content, path, may_read, translate_ai_toolkit)
    if is_json and content.keys() & set(onetrainer.MARKS):
        return _translated(content, path, may_read, onetrainer.translate_onetrainer)
    if is_json and content.keys() & {"network_module", "optimizer_type"}:
        return _translated(content, path, may_read, translate_kohya)
    if is_json and content.keys() & set(kohya_gui.MARKS):
        return _translated(content, path, may_read, kohya_gui.as_arguments, translate_kohya)
    values = parse_config(path, text)
    refused = [key.strip() for key in (values.pop("not_honoured", None) or "").split(",") if key.strip()]
    return Imported(values, refused, [])


def _translated(content: dict[str, Any], path: Path, may_read: MayRead, *translators: Translator) -> Imported:
    recipe = Translation(content, path, may_read)
    with blaming(path):
        for translate in translators:
            translate(recipe)
        return recipe.finish()


def _arguments(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """sd-scripts reads its sections as one."""
    if "datasets" in content or "directory" in content:
        raise TagloomError("a dataset config, and no recipe", "Give it as data, or name it in dataset_config.", path)
    if not content:
        raise TagloomError("holds no settings", "Pick another file.", path)
    arguments: dict[str, Any] = {}
    for key, value in content.items():
        arguments |= value if isinstance(value, dict) else {key: value}
    return arguments


def _metadata(path: Path) -> dict[str, Any]:
    header = read_header(path)
    if "ss_learning_rate" not in header.metadata:
        raise TagloomError("holds no training settings", "Use a file from kohya's trainer or from Tagloom.", path)
    has_text_layers = any(key.startswith("lora_te") for key in header.entries)
    return {"ss_network_train_unet_only": not has_text_layers} | header.metadata
