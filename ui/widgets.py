"""Gradio widgets derived from the settings, and events, in the forms that Gradio 3.41 to 6 share."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gradio as gr

from ..engine.settings import SETTINGS, Setting
from .markup import with_labels

GRADIO = int(gr.__version__.split(".")[0])
_TRUTHS = {None: "auto", True: "on", False: "off"}


class Form:
    """The tab's widgets by name. Handlers get their values as one mapping, and may answer with one."""

    def __init__(self) -> None:
        self.widgets: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.widgets[name]

    def add(self, name: str, kind: Any, *arguments: Any, **options: Any) -> Any:
        if kind is gr.State:
            widget = kind(*arguments, **options)
        else:
            widget = kind(*arguments, elem_id=f"tagloom-{name}", **options)
        widget.do_not_save_to_config = True  # the webui would freeze today's defaults in ui-config.json
        self.widgets[name] = widget
        return widget

    def settings(self, *names: str, table: Mapping[str, Setting] = SETTINGS) -> None:
        for name in names:
            setting = table[name]
            value = shown(name, setting.default) if table is SETTINGS else setting.default
            common = {"label": setting.label, "info": with_labels(setting.help)}
            if setting.choices or value == "auto":
                choices = list(setting.choices or ("on", "off"))
                if setting.default is None:
                    choices.insert(0, "auto")
                self.add(name, gr.Radio, choices, value=value, **common)
            elif setting.kind is bool:
                self.add(name, gr.Checkbox, value, **common)
            elif isinstance(value, str):  # Gradio 3 shows an empty number as 0
                if name == "sample_prompts":
                    lines = {"lines": 2, "max_lines": 16}
                else:
                    lines = {"max_lines": 1}
                self.add(name, gr.Textbox, value, **lines, **common)
            else:
                self.add(name, gr.Number, value, step=1 if setting.kind is int else 0.01, **common)

    def showing(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Settings' values as their widgets hold them."""
        return {name: shown(name, value) for name, value in values.items()}

    def remember(self, blocks: gr.Blocks, names: Iterable[str], *after_restoring: dict[str, Any]) -> None:
        """Keeps their values over a reload. They stay in the browser's tab, where no other visitor sees them."""
        names = list(names)
        script = "js" if GRADIO >= 4 else "_js"
        first = {name: self[name].value for name in names}
        storing = (
            f"(...values) => {{ sessionStorage.tagloom = JSON.stringify([{json.dumps(names)}, values]); return []; }}"
        )
        self.add("stored", gr.Textbox, elem_classes="tagloom-unseen")

        def restore(values: dict[str, Any]) -> dict[str, Any]:
            stored = zip(*json.loads(values.get("stored") or "[[], []]"), strict=False)
            return {name: value for name, value in stored if name in first and value not in (first[name], None)}

        restoring = self.call(restore, ["stored"], " ".join(names)) | {script: "() => sessionStorage.tagloom ?? ''"}
        in_turn(blocks.load(**restoring), *after_restoring)
        self.on_each_change(names, {"fn": None, "inputs": [self[name] for name in names], script: storing})

    def on_each_change(self, names: Iterable[str], call: dict[str, Any]) -> None:
        triggers = [self[name].change for name in names]
        if GRADIO >= 4:
            gr.on(triggers, **call)
            return
        for trigger in triggers:
            trigger(**call)

    def call(
        self, handler: Callable[[dict[str, Any]], Mapping[str, Any]], inputs: Iterable[str], outputs: str
    ) -> dict[str, Any]:
        """The arguments of an event. Outputs that the handler does not name stay as they are."""
        given = list(dict.fromkeys(inputs))
        names = outputs.split()

        def run(*values: Any) -> Any:
            answer = handler({name: value for name, value in zip(given, values, strict=True) if value is not None})
            updates = [answer.get(name, gr.update()) for name in names]
            return updates if len(names) > 1 else updates[0]

        wires = {"inputs": [self[name] for name in given], "outputs": [self[name] for name in names]}
        return {"fn": run, "show_progress": "hidden", "api_name": False} | wires

    def on_change(self, names: Iterable[str], call: dict[str, Any], *later: dict[str, Any]) -> None:
        """Make `call` on any change, so that what it shows last comes from the last change; then the `later` ones."""
        triggers = [self[name].change for name in names]
        if GRADIO >= 4:
            in_turn(gr.on(triggers, trigger_mode="always_last", **call), *later)
            return
        for trigger in triggers:  # Gradio 3 drops a change that comes while the handler runs
            in_turn(trigger(**call), call, *later)


def in_turn(event: Any, *calls: dict[str, Any]) -> None:
    for call in calls:
        event = event.then(**call, **{"trigger_mode": "always_last"} if GRADIO >= 4 else {})


def shown(name: str, value: Any) -> Any:
    """A setting's value as its widget holds it."""
    setting = SETTINGS[name]
    if setting.default is not None:
        return value
    if setting.kind is bool:
        return _TRUTHS[value]
    if value is not None:
        return str(value)
    return "auto" if setting.choices else ""
