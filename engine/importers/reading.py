"""From a file of settings to settings, whichever trainer wrote it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..dataset.formats.concepts import table
from ..dataset.formats.lists import parse_json
from ..dataset.formats.toml_text import parse_toml
from ..errors import TagloomError, blaming
from ..files import read_text
from ..settings.config import parse_config
from ..weights.header import read_header
from ..yaml_text import read_yaml
from . import kohya_gui, onetrainer, recognising
from .ai_toolkit import translate_ai_toolkit
from .civitai import translate_civitai
from .easy_scripts import from_easy_scripts
from .essentials import check_essentials
from .folder_options import put_folder_options
from .front_ends import from_front_end
from .kohya import translate_kohya
from .kohya_metadata import from_metadata
from .musubi import translate_musubi
from .translation import Imported, MayRead, Translation

SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".safetensors")
Translator = Callable[[Translation], None]
_TRAINED_FILE = "a trained file"
_NO_SECTIONS = ("optimizer_args", "network_args", "attribution")


def read_recipe(path: Path, may_read: MayRead = bool, data: str | None = None) -> Imported:
    """`may_read` guards the other files that it names. `data` takes the place of its own images."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        recipe = Translation(_metadata(path), path, may_read, _TRAINED_FILE, data)
        return _translated(recipe, from_metadata, translate_kohya)
    text = read_text(path)
    content = _content(path, text)
    trainer = recognising.trainer_of(content, suffix)
    if trainer == recognising.TAGLOOM:
        values = parse_config(path, text)
        refused = [key.strip() for key in (values.pop("not_honoured", None) or "").split(",") if key.strip()]
        return Imported(values | {"data": data} if data else values, refused, [], trainer, [])
    if not trainer or trainer not in _TRANSLATORS:
        cause = "no recipe that Tagloom knows"
        if trainer:
            cause = f"a recipe of {trainer}, which Tagloom does not read"
        remedy = f"It reads those of {', '.join(_TRANSLATORS)}. Or type the values as Tagloom's own settings."
        raise TagloomError(cause, remedy, path)
    return _translated(Translation(content, path, may_read, trainer, data), *_TRANSLATORS[trainer])


def _content(path: Path, text: str) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".toml":
        content = parse_toml(str(path), text)
    elif suffix == ".json" and text.strip():
        content = table(parse_json(str(path), text, numbers_as_text=False))
    else:
        content = read_yaml(str(path), text)
    if isinstance(content.get("datasets", content.get("directory")), list):
        raise TagloomError("a dataset config, and no recipe", "Give it as data, or name it in dataset_config.", path)
    if all(value in (None, "", {}, []) for value in content.values()):
        raise TagloomError("holds no settings", "Pick another file.", path)
    return content


def _translated(recipe: Translation, *translators: Translator) -> Imported:
    with blaming(recipe.path):
        for translate in translators:
            translate(recipe)
        put_folder_options(recipe)
        check_essentials(recipe)
        return recipe.finish()


def _join_sections(recipe: Translation) -> None:
    """sd-scripts reads a TOML's sections as one. Front ends wrap their JSON in one."""
    is_toml = recipe.path.suffix.lower() == ".toml"
    outer = {}
    inner: dict[str, Any] = {}
    for name, value in recipe.source.items():
        is_section = isinstance(value, dict) and (is_toml or recognising.is_section(value, recipe.trainer))
        if not is_section or (name in _NO_SECTIONS and not is_toml):
            outer[name] = value
            continue
        for key in sorted(value.keys() & inner.keys()):
            if not is_toml and inner[key] != value[key]:
                raise TagloomError(f"holds several recipes, which differ in {key}", "Save one in a file of its own.")
        inner |= value
    recipe.source = outer | inner


def _metadata(path: Path) -> dict[str, Any]:
    header = read_header(path)
    if "ss_learning_rate" not in header.metadata:
        raise TagloomError("holds no training settings", "Use a file from kohya's trainer or from Tagloom.", path)
    has_text_layers = any(key.startswith("lora_te") for key in header.entries)
    return {"ss_network_train_unet_only": not has_text_layers} | header.metadata


_TRANSLATORS: dict[str, tuple[Translator, ...]] = {
    recognising.KOHYA_SS: (_join_sections, from_front_end, kohya_gui.as_arguments, translate_kohya),
    recognising.SD_SCRIPTS: (_join_sections, from_front_end, translate_kohya),
    recognising.EASY_SCRIPTS: (from_easy_scripts, translate_kohya),
    recognising.MUSUBI: (_join_sections, translate_musubi),
    recognising.CIVITAI: (_join_sections, translate_civitai),
    recognising.ONETRAINER: (onetrainer.translate_onetrainer,),
    recognising.AI_TOOLKIT: (translate_ai_toolkit,),
}
