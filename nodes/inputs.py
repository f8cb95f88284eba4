"""Node inputs, derived from the settings."""

import math
from collections.abc import Mapping
from typing import Any

from ..engine.settings import SETTINGS

Inputs = dict[str, tuple[Any, ...]]

CAPTIONS, STATE, TRAIN_SETTINGS = "TAGLOOM_CAPTIONS", "TAGLOOM_STATE", "TAGLOOM_SETTINGS"
CAPTIONS_INPUT: Inputs = {"captions": (CAPTIONS, {"tooltip": "From Load Captions, or from a node after it."})}


class Node:
    CATEGORY = "Tagloom"
    FUNCTION = "run"


def widget(name: str, **overrides: Any) -> tuple[Any, ...]:
    """A number widget cannot be empty, so 0 stands for a setting's own default."""
    setting = SETTINGS[name]
    options = {"default": setting.default, "tooltip": setting.help}
    kind: Any = {str: "STRING", bool: "BOOLEAN", int: "INT", float: "FLOAT"}[setting.kind]
    if setting.choices:
        kind = list(setting.choices)
    elif setting.kind in (int, float):
        options |= {"min": setting.low, "max": setting.high if setting.high < math.inf else 2**31}
        if setting.kind is float:
            options |= {"step": 1e-6 if name == "learning_rate" else 0.01, "round": False}
        if setting.default is None and "default" not in overrides:
            options |= {"default": 0, "min": 0, "tooltip": f"{setting.help} 0 takes the default."}
    elif setting.default is None and setting.kind is bool:
        kind, options["default"] = ["auto", "on", "off"], "auto"
    elif setting.default is None:
        options["default"] = ""
    return kind, options | overrides


def widgets(*names: str) -> Inputs:
    return {name: widget(name) for name in names}


def chosen(values: Mapping[str, Any]) -> dict[str, Any]:
    """Widget values as settings."""
    return {name: value for name, value in values.items() if value != 0 or SETTINGS[name].default is not None}
