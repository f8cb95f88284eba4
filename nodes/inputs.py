"""Node inputs, derived from the settings."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import folder_paths

from ..engine.errors import missing_package
from ..engine.files import typed_path
from ..engine.settings import SETTINGS, Setting

Inputs = dict[str, tuple[Any, ...]]

CAPTIONS = "TAGLOOM_CAPTIONS"
STATE = "TAGLOOM_STATE"
TRAIN_SETTINGS = "TAGLOOM_SETTINGS"
CAPTIONS_INPUT: Inputs = {"captions": (CAPTIONS, {"tooltip": "From Load Captions, or from a node after it."})}
NODE_ID: Any = {"node_id": "UNIQUE_ID"}
_FINE = {"learning_rate": 1e-7, "text_encoder_lr": 1e-7, "ema_decay": 1e-4}


class Node:
    CATEGORY = "Tagloom"
    FUNCTION = "call"
    run: Callable[..., Any]

    def call(self, **inputs: Any) -> Any:
        try:
            return self.run(**inputs)
        except ModuleNotFoundError as error:  # what the host lacks is imported only when it is needed
            raise missing_package(error) from error


def widget(name: str, **overrides: Any) -> tuple[Any, ...]:
    return widget_of(SETTINGS[name], **overrides)


def widget_of(setting: Setting, **overrides: Any) -> tuple[Any, ...]:
    """A number widget cannot be empty, so 0 stands for a setting's own default."""
    options = {"default": setting.default, "tooltip": setting.help}
    kind: Any = {str: "STRING", bool: "BOOLEAN", int: "INT", float: "FLOAT"}[setting.kind]
    unset = setting.default is None and "default" not in overrides
    if setting.choices:
        kind = list(setting.choices)
    elif setting.kind in (int, float):
        options |= {"min": setting.low, "max": setting.high if setting.high < math.inf else 2**31}
        if setting.kind is float:
            options |= {"step": _FINE.get(setting.name, 0.01), "round": False}
        if unset:
            options |= {"default": 0, "min": 0, "tooltip": f"{setting.help} 0 takes the default."}
    elif unset and setting.kind is bool:
        kind = ["on", "off"]
    elif unset:
        options["default"] = ""
    if unset and isinstance(kind, list):
        kind = ["auto", *kind]
        options["default"] = "auto"
    return kind, options | overrides


def widgets(*names: str) -> Inputs:
    return {name: widget(name) for name in names}


def number(default: int, low: int, high: int, tooltip: str) -> tuple[Any, ...]:
    return "INT", {"default": default, "min": low, "max": high, "tooltip": tooltip}


def chosen(values: Mapping[str, Any]) -> dict[str, Any]:
    """Widget values as settings."""
    unset = [name for name, value in values.items() if value == 0 and SETTINGS[name].default is None]
    return {**values, **dict.fromkeys(unset)}


def input_path(text: str) -> str:
    """A relative one starts in the host's input folder, unless it is found only from where the host was started."""
    if not text.strip():
        return text
    within = Path(folder_paths.get_input_directory(), os.path.expanduser(text.strip().strip('"')))
    if within.exists() or not typed_path(text).exists():
        return str(within)
    return text
