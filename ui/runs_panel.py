"""Earlier runs: their settings, curves, samples and saves."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import gradio as gr

from ..engine.errors import TagloomError
from ..engine.report.report import best_step
from ..engine.runs.account import Account, runs_in
from ..engine.runs.resuming import MOVED_DATASETS, MOVED_MODELS, prepare_resume
from ..engine.runs.run import Run
from ..engine.settings import SETTINGS
from ..engine.settings.config import config_text
from ..engine.settings.unused import used_settings
from . import markup
from .library import Library, Values
from .report_panel import ReportPanel
from .widgets import Form

_MOVED = {name: f"moved_{name}" for name in (*MOVED_DATASETS, *MOVED_MODELS)}
_ALONE = "(no other run)"


class RunsPanel:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._host = library.host
        self._form = form
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        with gr.Row():
            with gr.Column(scale=1):
                form.add("run", gr.Dropdown, [], label="Run", allow_custom_value=True)
                form.add("other", gr.Dropdown, [_ALONE], value=_ALONE, label="Beside it", allow_custom_value=True)
                form.add("model_step", gr.Dropdown, [], label="Save", allow_custom_value=True)
                form.add("offered", gr.State)  # what the fields were filled for, so that a choice in them stays
                form.add("send", gr.Button, "Send to the model folder" if self._host.lists_models else "Download")
                form.add("sent", gr.HTML)
                form.add("download", gr.File, label="Click to download", visible=False, interactive=False)
                info = "Raise it to train a finished run on."
                form.add("total", gr.Textbox, label="Steps in all", info=info, max_lines=1)
                with gr.Accordion("If its images or its model have moved", open=False):
                    for name, field in _MOVED.items():
                        form.add(field, gr.Textbox, label=f"{SETTINGS[name].label} is now at", max_lines=1)
                form.add("extend", gr.Button, "Resume or extend")
                with gr.Accordion("Its settings", open=False):
                    form.add("recorded", gr.HTML)
            with gr.Column(scale=3):
                form.add("history", gr.HTML)
                self.report = ReportPanel(library, form, self._run)

    def wire(self) -> list[dict[str, Any]]:
        """Returns the calls that show it anew."""
        form = self._form
        history = form.call(self._history, ["run", "other"], "history")
        show = [
            history,
            form.call(self._show, ["run", "offered"], "recorded total model_step offered"),
            *self.report.wire(),
        ]
        everything = [form.call(self._list, ["run", "other"], "run other"), *show]
        form.on_change(["run"], *show)
        form.on_change(["other"], history)
        form.on_change(["turn"], *everything)
        forget = form.call(lambda _: {"sent": "", "download": gr.update(visible=False)}, [], "sent download")
        form.on_change(["run", "model_step"], forget)
        form["extend"].click(
            **form.call(self._extend, ["run", "total", *_MOVED.values()], " ".join(["sent panels", *_MOVED.values()]))
        )
        form["send"].click(**form.call(self._send, ["run", "model_step"], "sent download"))
        return [forget, *everything]

    def _run(self, values: Values, field: str = "run") -> Run:
        if not (run := runs_in(self._host.runs).get(values.get(field) or "")):
            raise TagloomError(f"Pick a run. They appear here once they are in {self._host.runs}")
        return run

    def _list(self, values: Values) -> dict[str, Any]:
        names = list(runs_in(self._host.runs))
        answer = {"run": gr.update(choices=names), "other": gr.update(choices=[_ALONE, *names])}
        # Only where they must change, or they would overwrite a newer choice.
        if values.get("run") not in names:
            answer["run"]["value"] = next(iter(names), None)
        if values.get("other") not in (_ALONE, *names):
            answer["other"]["value"] = _ALONE
        return answer

    def _history(self, values: Values) -> dict[str, Any]:
        try:
            runs = [self._run(values)]
            if values.get("other", _ALONE) not in (_ALONE, values["run"]):
                runs.append(self._run(values, "other"))
            views = [_view(Account.read(run)) for run in runs]
            history = markup.beside(*views)
            if len(runs) > 1:
                history += _differences(*runs)
            return {"history": history}
        except (TagloomError, OSError) as error:
            return {"history": markup.message(str(error))}

    def _show(self, values: Values) -> dict[str, Any]:
        try:
            account = Account.read(self._run(values))
            saves = account.saves
            best = best_step(account)
            recorded = config_text(_settings_of(account.run))
        except (TagloomError, OSError):  # the history says why
            return {"recorded": "", "total": "", "model_step": gr.update(choices=[], value=None), "offered": None}
        if (offered := (account.run, list(saves), best, account.last_step)) == values.get("offered"):
            return {}
        labels = {step: f"step {step} (best)" if step == best else f"step {step}" for step in saves}
        chosen = best if best in saves else max(saves, default=0)
        return {
            "recorded": markup.message(recorded, "table"),
            "offered": offered,
            "total": str(account.last_step),
            "model_step": gr.update(choices=list(labels.values()), value=labels.get(chosen)),
        }

    def _extend(self, values: Values) -> dict[str, Any]:
        try:
            run = self._run(values)
            self._host.gpu.check()
            moved = {name: values.get(field, "").strip() for name, field in _MOVED.items()}
            steps = SETTINGS["steps"].parse(values.get("total"))
            prepare_resume(run, moved | self._library.model_paths(moved) | {"steps": steps}, self._host.read_dataset)
            if Account.read(run).result:
                raise TagloomError("This run is finished. To train on, raise its steps.")
            self._host.training.start(lambda _: (run, ""))
        except (TagloomError, OSError) as error:
            return {"sent": markup.message(str(error), "error")}
        return {"sent": "", "panels": gr.update(selected="train")} | dict.fromkeys(_MOVED.values(), "")

    def _send(self, values: Values) -> dict[str, Any]:
        try:
            run = self._run(values)
            steps = [word for word in str(values.get("model_step")).split() if word.isdecimal()]
            if not steps:
                raise TagloomError("Pick a save.")
            path = run.save_of(int(steps[0]))
            answer = {"sent": markup.message(self._host.send(run, path), "done")}
            # Gradio serves only copies, and a whole model's would fill the temporary folder.
            if not (self._host.lists_models or run.settings().trains_base):
                copy = shutil.copy(path, Path(tempfile.mkdtemp(dir=self._scratch.name)))
                answer["download"] = gr.update(value=copy, visible=True)
        except (TagloomError, OSError) as error:
            return {"sent": markup.message(str(error), "error")}
        return answer


def _view(account: Account) -> str:
    words = markup.heading(account.run.folder.name) + markup.message(account.describe())
    return words + markup.curves(account) + markup.samples(account)


def _settings_of(run: Run) -> dict[str, Any]:
    recipe = run.header()["recipe"]
    of_captions = {name: value for step in recipe["steps"] for name, value in step.items() if name in SETTINGS}
    return of_captions | {"seed": recipe["seed"]} | used_settings(run.settings())


def _differences(first: Run, second: Run) -> str:
    sides = [_settings_of(run) for run in (first, second)]
    rows = [["Setting", first.folder.name, second.folder.name]]
    for name, setting in SETTINGS.items():
        values = [side.get(name, setting.default) for side in sides]
        if values[0] != values[1]:
            rows.append([setting.label, *("" if value is None else str(value) for value in values)])
    if rows[1:]:
        return markup.table(rows)
    return markup.message("Their settings are the same.")
