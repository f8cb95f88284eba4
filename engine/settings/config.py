"""The YAML file of settings that the command line and the tab share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import suggestion
from ..yaml_text import Node, YamlFile, tidy
from . import SETTINGS, Setting

OUT = Setting("out", str, None, "A new folder for the run. The result is named after it.")
EPOCH = Setting("epoch", int, 0, "The first epoch to show. Epochs count from 0.", 0, 10**12)
JSON = Setting("json", bool, False, "Print JSON, one object a line.")
CSV = Setting("csv", str, None, "Write the whole table to this new file too.")
CARD = Setting("card", float, None, "Plan for a card with this many GB of VRAM. Default: your own.", 2, 1000)
_KNOWN = SETTINGS | {setting.name: setting for setting in (OUT, EPOCH, JSON, CSV)}
_LISTS = ("remove_tags", "rename_tags", "tag_weights", "sample_prompts")


def config_text(values: Mapping[str, Any]) -> str:
    """The settings among `values` that differ from their defaults."""
    known = SETTINGS | {OUT.name: OUT}
    parsed = {name: setting.parse(values[name]) for name, setting in known.items() if name in values}
    changed = {name: value for name, value in parsed.items() if value != known[name].default}
    if changed:
        return yaml.safe_dump(changed, sort_keys=False, allow_unicode=True, width=10**6)
    return ""


def is_setting(key: str) -> bool:
    return _name(key) in _KNOWN


def _name(key: str) -> str:
    return key.lower().replace("-", "_")


def parse_config(path: Path, text: str) -> dict[str, Any]:
    file = YamlFile(str(path), tidy(text))
    values = {}
    for key, node in file.mapping().items():
        name = _name(key)
        if name not in _KNOWN:
            raise file.error(node.line, f"unknown setting '{key}'", suggestion(name, _KNOWN))
        if name in _LISTS:
            node = Node(_as_lines(file, key, node), node.line)
        if node.value:
            values[name] = file.parse(key, node, _KNOWN[name].parse)
        else:
            values[name] = _KNOWN[name].default
    return values


def _as_lines(file: YamlFile, key: str, node: Node) -> str:
    """Tag rules may be written as YAML lists or mappings."""
    if isinstance(node.value, list):
        return "\n".join(_as_lines(file, key, item) for item in node.value)
    if isinstance(node.value, dict):
        link = " -> " if "rename" in key else ": "
        return "\n".join(name + link + file.scalar(key, item) for name, item in node.value.items())
    return node.value


def overlaid(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later ones win, and over those settings too that would undo them."""
    values: dict[str, Any] = {}
    for layer in layers:
        overruled = []
        if layer.get("steps") or layer.get("epochs"):  # both say how long
            overruled += ["steps", "epochs"]
        resolution = layer.get("resolution")
        if resolution and values.get("resolution") not in (None, 0, resolution):
            overruled += ["more_resolutions", *sizes_at_odds(values, resolution)]
        values = {name: value for name, value in values.items() if name not in overruled}
        values |= layer
    return values


def sizes_at_odds(values: Mapping[str, Any], resolution: int) -> list[str]:
    """The settings that would keep images from being trained at this resolution."""
    names = ["fixed_size"]
    if 0 < (values.get("max_bucket_side") or 0) <= resolution:
        names.append("max_bucket_side")
    if (values.get("min_bucket_side") or 0) >= resolution:
        names.append("min_bucket_side")
    return names
