"""Tagloom: LoRA and full fine-tuning from captions that are shuffled anew each epoch.

This folder is the Python package, the ComfyUI node pack and the webui extension. Importing it loads nothing else.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"
WEB_DIRECTORY = "web"


def __getattr__(name: str) -> Any:
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        return getattr(import_module(".nodes", __name__), name)
    raise AttributeError(name)
