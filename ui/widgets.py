"""Gradio widgets derived from the settings, in the forms that Gradio 3.41 to 6 share."""

from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import gradio as gr

from ..engine.settings import SETTINGS


class Form:
    """The tab's widgets by setting name. Handlers get all their values as one mapping."""

    def __init__(self) -> None:
        self.widgets: dict[str, Any] = {}

    def add(self, name: str, widget: Any) -> Any:
        widget.do_not_save_to_config = True  # the webui would freeze today's defaults in ui-config.json
        self.widgets[name] = widget
        return widget

    def settings(self, *names: str) -> None:
        for name in names:
            self.add(name, _widget(name))

    def inputs(self) -> set[Any]:
        return set(self.widgets.values())

    def values(self, sent: Mapping[Any, Any]) -> dict[str, Any]:
        return {name: sent[widget] for name, widget in self.widgets.items() if sent.get(widget) is not None}


def _widget(name: str) -> Any:
    setting = SETTINGS[name]
    common = {"label": setting.label, "info": setting.help, "elem_id": f"tagloom-{name}"}
    if setting.choices:
        return gr.Radio(list(setting.choices), value=setting.default, **common)
    if setting.default is None and setting.kind is bool:
        return gr.Radio(["auto", "on", "off"], value="auto", **common)
    if setting.kind is bool:
        return gr.Checkbox(setting.default, **common)
    if setting.default is None or setting.kind is str:  # Gradio 3 shows an empty number as 0
        return gr.Textbox(setting.default, placeholder="default", max_lines=1, **common)
    return gr.Number(setting.default, step=1 if setting.kind is int else 0.01, **common)


def on_change(widgets: list[Any], handler: Callable[..., Any], inputs: Any, outputs: Any) -> None:
    """Run `handler` on any change, so that what it shows last comes from the last change."""
    call = {"fn": handler, "inputs": inputs, "outputs": outputs, "show_progress": "hidden"}
    if int(gr.__version__.split(".")[0]) >= 4:
        gr.on([widget.change for widget in widgets], trigger_mode="always_last", **call)
        return
    for widget in widgets:  # Gradio 3 drops a change that comes while the handler runs
        widget.change(**call).then(**call)


def message(text: str, kind: str = "note") -> str:
    return f'<div class="tagloom-{kind}">{escape(text)}</div>'
