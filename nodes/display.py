"""What a node shows: while it runs, and afterwards through web/tagloom.js."""

from html import escape
from typing import Any

from comfy import model_management
from comfy.utils import ProgressBar
from PIL import Image
from server import PromptServer


def showing(result: tuple[Any, ...], images: list[dict[str, str]] | None = None, **view: Any) -> dict[str, Any]:
    return {"result": result, "ui": {"tagloom": [view]} | ({"images": images} if images else {})}


def free_gpu() -> None:
    model_management.unload_all_models()
    model_management.soft_empty_cache()


class Meter:
    """The node's progress bar, its line of text and its live picture. Showing raises once the user has cancelled."""

    def __init__(self, node_id: str | None) -> None:
        self._node_id = node_id
        self._bar = ProgressBar(1)
        self._shown: tuple[int, int, str] = (0, 0, "")

    def show(self, done: int, total: int, text: str = "", picture: Image.Image | None = None) -> None:
        model_management.throw_exception_if_processing_interrupted()
        if picture or (done, total) != self._shown[:2]:
            self._bar.update_absolute(done, max(total, 1), picture and ("JPEG", picture, 512))
        if text != self._shown[2]:
            PromptServer.instance.send_progress_text(escape(text), self._node_id)  # the page takes this as HTML
        self._shown = done, total, text

    @property
    def has_shown(self) -> bool:
        return any(self._shown)

    def checking(self, done: int, total: int) -> None:
        if done % 50 == 0:
            self.show(done, total)
