"""Clicking through this machine's folders. Only for the tab on its own, which no other machine reaches."""

from pathlib import Path
from typing import Any

import gradio as gr
import psutil

from ..engine.files import typed_path
from .library import Values
from .widgets import Form, in_turn

_MOST_ENTRIES = 300
_OPEN = "Browse"
_CLOSE = "Close the list"


class PathPicker:
    """For the text box `name`. It lists folders, and files with those suffixes."""

    def __init__(self, form: Form, name: str, suffixes: tuple[str, ...]) -> None:
        self._name = name
        self._suffixes = suffixes
        self._button = f"{name}_browse"
        self._entries = f"{name}_entries"
        button = form.add(self._button, gr.Button, _OPEN, size="sm")
        entries = form.add(self._entries, gr.Radio, [], visible=False, elem_classes="tagloom-entries")
        button.click(**form.call(self._toggle, [name, self._button], f"{self._entries} {self._button}"))
        in_turn(
            entries.input(**form.call(self._pick, [self._entries], name)), form.call(self._list, [name], self._entries)
        )

    def _toggle(self, values: Values) -> dict[str, Any]:
        if values[self._button] == _CLOSE:
            return {self._entries: gr.update(visible=False), self._button: _OPEN}
        return self._list(values) | {self._button: _CLOSE}

    def _pick(self, values: Values) -> dict[str, Any]:
        return {self._name: values[self._entries]} if self._entries in values else {}

    def _list(self, values: Values) -> dict[str, Any]:
        typed = typed_path(values.get(self._name) or "~")
        folder = next((path for path in (typed, *typed.parents) if path.is_dir()), Path.home())
        try:
            inner = sorted(folder.glob("[!.]*"), key=lambda path: path.name.lower())
            choices = [(f"{path.name}/", str(path)) for path in inner if path.is_dir()]
            choices += [(path.name, str(path)) for path in inner if path.suffix.lower() in self._suffixes]
        except OSError:  # not ours to read
            choices = []
        outer = [("↑ Up", str(folder.parent))]
        if folder.parent == folder:  # Windows has several roots
            outer = [(disk.mountpoint, disk.mountpoint) for disk in psutil.disk_partitions()]
        listed = outer + choices[:_MOST_ENTRIES]
        return {self._entries: gr.update(choices=listed, value=None, label=f"In {folder}", visible=True)}
