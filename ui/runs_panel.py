"""Earlier runs: their settings, curves, samples and saves."""

from typing import Any

import gradio as gr

from ..engine.errors import TagloomError
from ..engine.runs.account import Account, runs_in
from ..engine.runs.resuming import MOVED_DATASETS, MOVED_MODELS, prepare_resume
from ..engine.runs.run import Run
from ..engine.settings import SETTINGS
from ..engine.settings.config import config_text
from ..engine.settings.unused import used_settings
from . import markup
from .library import Library, Values
from .widgets import Form

_MOVED = {name: f"moved_{name}" for name in (*MOVED_DATASETS, *MOVED_MODELS)}


class RunsPanel:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._host = library.host
        self._form = form
        with gr.Row():
            with gr.Column(scale=2):
                form.add("run", gr.Dropdown, [], label="Run", allow_custom_value=True)
                form.add(
                    "total", gr.Textbox, label="Steps in all", info="Raise it to train a finished run on.", max_lines=1
                )
                with gr.Accordion("If its images or its model have moved", open=False):
                    for name, field in _MOVED.items():
                        form.add(field, gr.Textbox, label=f"{SETTINGS[name].label} is now at", max_lines=1)
                form.add("extend", gr.Button, "Resume or extend")
                form.add("model_step", gr.Dropdown, [], label="Save", allow_custom_value=True)
                form.add("send", gr.Button, "Send to the model folder" if self._host.lists_models else "Show its path")
                form.add("sent", gr.HTML)
                with gr.Accordion("Its settings", open=False):
                    form.add("recorded", gr.HTML)
            with gr.Column(scale=3):
                form.add("history", gr.HTML)

    def wire(self) -> list[dict[str, Any]]:
        """Returns the calls that show it anew."""
        form = self._form
        show = form.call(self._show, ["run"], "history recorded total model_step sent")
        form.on_change(["run"], show)
        form["extend"].click(
            **form.call(self._extend, ["run", "total", *_MOVED.values()], " ".join(["sent panels", *_MOVED.values()]))
        )
        form["send"].click(**form.call(self._send, ["run", "model_step"], "sent"))
        return [form.call(self._list, ["run"], "run"), show]

    def _run(self, values: Values) -> Run:
        if not (run := runs_in(self._host.runs).get(values.get("run") or "")):
            raise TagloomError(f"Pick a run. They appear here once they are in {self._host.runs}")
        return run

    def _list(self, values: Values) -> dict[str, Any]:
        names = list(runs_in(self._host.runs))
        return {
            "run": gr.update(
                choices=names, value=values["run"] if values.get("run") in names else next(iter(names), None)
            )
        }

    def _show(self, values: Values) -> dict[str, Any]:
        try:
            account = Account.read(run := self._run(values))
            header = run.header()
            saves = account.saves
            best = account.best_step
            recipe = {name: value for step in header["recipe"]["steps"] for name, value in step.items()}
            recorded = config_text(recipe | {"seed": header["recipe"]["seed"]} | used_settings(run.settings()))
            view = markup.message(account.describe()) + markup.curves(account) + markup.samples(account)
        except (TagloomError, OSError) as error:
            return {
                "history": markup.message(str(error)),
                "recorded": "",
                "model_step": gr.update(choices=[], value=None),
            }
        labels = {step: f"step {step} (lowest validation loss)" if step == best else f"step {step}" for step in saves}
        return {
            "history": view,
            "recorded": markup.message(recorded, "table"),
            "total": str(header["last_step"]),
            "model_step": gr.update(
                choices=list(labels.values()), value=labels.get(best if best in saves else max(saves, default=0))
            ),
            "sent": "",
        }

    def _extend(self, values: Values) -> dict[str, Any]:
        try:
            run = self._run(values)
            training = self._host.training
            if training.busy:
                raise TagloomError("A run is training already. Stop it first.")
            moved = {name: values.get(field, "").strip() for name, field in _MOVED.items()}
            steps = SETTINGS["steps"].parse(values.get("total"))
            prepare_resume(run, moved | self._library.model_paths(moved) | {"steps": steps}, self._host.read_dataset)
            if Account.read(run).result:
                raise TagloomError("This run is finished. To train on, raise its steps.")
            training.start(lambda _: (run, ""))
        except (TagloomError, OSError) as error:
            return {"sent": markup.message(str(error), "error")}
        return {"sent": "", "panels": gr.update(selected="train")} | dict.fromkeys(_MOVED.values(), "")

    def _send(self, values: Values) -> dict[str, Any]:
        def render() -> str:
            run = self._run(values)
            steps = [word for word in str(values.get("model_step")).split() if word.isdecimal()]
            if not steps:
                raise TagloomError("Pick a save.")
            return markup.message(self._host.send(run, run.save_of(int(steps[0]))), "done")

        return {"sent": markup.attempt(render)}
