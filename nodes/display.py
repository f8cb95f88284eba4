"""What a node shows in its panel, which web/tagloom.js draws: while it runs, and afterwards."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import folder_paths
from comfy import model_management
from comfy.utils import ProgressBar
from server import PromptServer

View = dict[str, Any]
_INTERVAL = 0.5  # seconds between views


def showing(result: tuple[Any, ...], **view: Any) -> dict[str, Any]:
    return {"result": result, "ui": {"tagloom": [view]}}


def served(path: Path, title: str) -> dict[str, str]:
    """A picture in the output folder. Its time keeps the browser from showing an older one of that name."""
    subfolder = path.parent.relative_to(folder_paths.get_output_directory()).as_posix()
    place = {"filename": path.name, "subfolder": subfolder, "type": "output"}
    return place | {"time": str(path.stat().st_mtime_ns), "title": title}


def free_gpu() -> None:
    model_management.unload_all_models()
    model_management.soft_empty_cache()


class Meter:
    """The node's progress bar and its live view. Showing raises once the user has cancelled."""

    def __init__(self, node_id: str | None) -> None:
        self._node_id = node_id
        self._bar = ProgressBar(1)
        self._sent = 0.0
        self._has_freed_gpu = False

    def show(self, done: int, total: int, text: str, more: Callable[[], View] = dict) -> None:
        model_management.throw_exception_if_processing_interrupted()
        if time.monotonic() - self._sent > _INTERVAL:
            self._sent = time.monotonic()
            self._bar.update_absolute(done, max(total, 1))
            self.send({"text": text, "share": done / max(total, 1)} | more())

    def send(self, view: View) -> None:
        PromptServer.instance.send_sync("tagloom.view", {"node": self._node_id, "view": view})

    def checking(self, done: int, total: int) -> None:
        self.show(done, total, f"Checking images {done} / {total}")

    def on_the_gpu(self, phase: str, done: int, total: int) -> None:
        """For work that may turn out to need none."""
        if not self._has_freed_gpu:
            free_gpu()
            self._has_freed_gpu = True
        self.show(done, total, f"{phase} {done} / {total}" if total else f"{phase}…")
