"""Tagloom: LoRA and full fine-tuning from captions that are shuffled anew each epoch.

This folder is the Python package, the ComfyUI node pack and the webui extension. Importing it loads nothing else.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"
WEB_DIRECTORY = "web"
_HOMES = {
    **dict.fromkeys(("captions", "check", "exposure", "train", "resume", "TagloomError"), ".python_api"),
    **dict.fromkeys(("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"), ".nodes"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(_HOMES[name], __name__), name)
