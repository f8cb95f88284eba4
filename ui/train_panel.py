"""Pick a checkpoint and a preset, press Start, and watch."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from ..engine.configs.reading import SUFFIXES, read_recipe
from ..engine.errors import TagloomError
from ..engine.runs.account import Account
from ..engine.runs.reports import describe_plan, diagnose
from ..engine.settings import SETTINGS, TrainSettings, schema
from ..engine.settings.config import config_text
from ..engine.settings.training_groups import TRAIN_GROUPS, BucketSettings, ImportSettings
from . import markup
from .library import MODEL_FILES, PART_FILES, Library, Values
from .training import Source
from .widgets import Form, in_turn, shown

_PRESETS = [("Character LoRA", "character"), ("Style LoRA", "style"), ("Full fine-tune", "full"), ("None", "none")]
_LENGTH = (
    "model",
    "preset",
    "mode",
    "steps",
    "epochs",
    "batch_size",
    "accumulation",
    "processes",
    "resolution",
    "rank",
    "learning_rate",
    *schema(BucketSettings),
)


class TrainPanel:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._form = form
        self._host = library.host
        self._training = library.host.training
        self._scratch = tempfile.TemporaryDirectory()
        with gr.Row():
            with gr.Column(scale=2):
                self._choices()
                for title, group in TRAIN_GROUPS.items():
                    with gr.Accordion(title, open=False):
                        self._part_lists(*(name for name in schema(group) if name in PART_FILES))
                        form.settings(*(name for name in schema(group) if name not in form.widgets))
                with gr.Accordion("Settings file or recipe", open=False):
                    gr.HTML(
                        markup.message(
                            "Tagloom's YAML, a recipe of kohya, OneTrainer or ai-toolkit, or a trained LoRA."
                        )
                    )
                    with gr.Row():
                        form.add("export", gr.Button, "Save settings")
                        form.add("import", gr.UploadButton, "Load settings", file_types=list(SUFFIXES))
                    form.add("file", gr.File, label="Click to download", visible=False, interactive=False)
                    form.add("filed", gr.HTML)
                    form.settings(*schema(ImportSettings))
            with gr.Column(scale=3):
                form.add("length", gr.HTML)
                with gr.Row():
                    form.add("train", gr.Button, "Start", variant="primary")
                    form.add("stop", gr.Button, "Stop and save", interactive=False)
                    form.add("resume", gr.Button, "Resume", interactive=False)
                with gr.Row():
                    form.add("plan", gr.Button, "Will it fit my GPU?", size="sm")
                    form.add("doctor", gr.Button, "Test my GPU", size="sm")
                form.add("advice", gr.HTML)
                form.add("status", gr.HTML)
                form.add("pictures", gr.HTML)
                form.add("pictured", gr.State)

    def _choices(self) -> None:
        form = self._form
        model = {"label": "Checkpoint", "info": SETTINGS["model"].help}
        if self._host.lists_models:
            names = list(self._host.checkpoints())
            form.add("model", gr.Dropdown, names, value=next(iter(names), None), allow_custom_value=True, **model)
            form.add("relist", gr.Button, "Refresh the list", size="sm")
        else:
            form.add("model", gr.Textbox, max_lines=1, **model)
        form.add("preset", gr.Radio, _PRESETS, value="character", label="Preset")
        with gr.Row():
            form.add(
                "name",
                gr.Textbox,
                "my_model",
                label="Name",
                info="Of the trained file. No file is replaced.",
                max_lines=1,
            )
            form.settings("steps")

    def _part_lists(self, *names: str) -> None:
        if not self._host.lists_models:
            return
        for name in names:
            words = {"label": SETTINGS[name].label, "info": SETTINGS[name].help}
            self._form.add(name, gr.Dropdown, self._part_names(), value="", allow_custom_value=True, **words)

    def wire(self, *after_loading: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns the calls that show it anew."""
        form = self._form
        outputs = "status pictures pictured train stop resume"
        length = form.call(self._length, SETTINGS, "length")
        status = form.call(self._status, ["pictured"], outputs)
        form.on_change(_LENGTH, length)
        form.on_change(["pulse"], status)
        for name, action in (("train", self._train), ("resume", self._resume), ("stop", self._stop)):
            form[name].click(**form.call(action, [*SETTINGS, "name", "pictured"], outputs))
        waiting = form.call(lambda _: {"advice": markup.message("One moment…")}, [], "advice")
        in_turn(form["plan"].click(**waiting), form.call(self._plan, SETTINGS, "advice"))
        in_turn(form["doctor"].click(**waiting), form.call(self._doctor, [], "advice"))
        forget = form.call(lambda _: {"advice": ""}, [], "advice")  # it was for other settings
        form.on_change(["data", *schema(TrainSettings)], forget)
        if self._host.lists_models:
            form["relist"].click(**form.call(self._relist, [], " ".join(["model", *PART_FILES])))
        form["export"].click(**form.call(self._export, SETTINGS, "file filed"))
        in_turn(
            form["import"].upload(**form.call(self._import, ["import"], " ".join([*SETTINGS, "filed"]))),
            *after_loading,
            length,
        )
        return [length, status]

    def pulse(self) -> str:
        """Changes whenever the status would."""
        training = self._training
        progress = self._training.progress
        counts = progress and (progress.describe(), len(progress.samples), len(progress.notes))
        return f"{id(training.run)} {counts} {training.busy} {training.stopping}"

    def start(self, source: Source) -> None:
        if not self._training.start(source):
            gr.Warning("A run is training already. Stop it first.")

    def _part_names(self) -> list[str]:
        return ["", *self._host.part_files()]

    def _relist(self, _: Values) -> dict[str, Any]:
        parts = {name: gr.update(choices=self._part_names()) for name in PART_FILES}
        return parts | {"model": gr.update(choices=list(self._host.checkpoints(refresh=True)))}

    def _train(self, values: Values) -> dict[str, Any]:
        self.start(partial(self._library.create_run, values))
        return self._status(values)

    def _resume(self, values: Values) -> dict[str, Any]:
        if run := self._training.run:
            self.start(lambda _: (run, ""))
        return self._status(values)

    def _stop(self, values: Values) -> dict[str, Any]:
        self._training.stop()
        return self._status(values)

    def _plan(self, values: Values) -> dict[str, Any]:
        return self._advice(lambda: describe_plan(self._library.job(values)))

    def _doctor(self, _: Values) -> dict[str, Any]:
        return self._advice(diagnose)

    def _advice(self, lines: Callable[[], list[str]]) -> dict[str, Any]:
        def render() -> str:
            self._host.check_gpu_is_free()
            with self._host.lending_gpu():
                return markup.message("\n".join(lines()))

        return {"advice": markup.attempt(render)}

    def _length(self, values: Values) -> dict[str, Any]:
        def render() -> str:
            check = self._library.check(values)
            settings = self._library.completed(values)
            check.captions.accepted()
            return markup.message(
                f"{check.facts['images']} images. {check.describe_length(check.steps(settings), settings)}"
            )

        return {"length": markup.attempt(render)}

    def _status(self, values: Values) -> dict[str, Any]:
        training = self._training
        progress = training.progress
        run = training.run
        busy = training.busy
        account = Account(run, progress) if run and progress else None
        resumable = bool(account and account.status != "finished")
        usable = {"train": not busy, "stop": busy, "resume": resumable and not busy}
        answer: dict[str, Any] = {name: gr.update(interactive=on) for name, on in usable.items()}
        if not progress:
            return answer
        failed = progress.status == "failed"
        parts = [
            "" if failed else markup.bar(progress.done / max(progress.total, 1)),
            markup.message(progress.describe(), "error" if failed else "note"),
            markup.message("Saving and stopping…" if training.stopping else ""),
            markup.message(training.outcome, "done"),
            *map(markup.message, [*progress.notes, *(account.describe_best() if account else ())]),
            markup.curves(account) if account else "",
        ]
        if values.get("pictured") != (pictured := f"{run} {len(progress.samples)} {busy}"):  # pictures are sent once
            pictures = markup.attempt(lambda: markup.samples(account)) if account else ""
            answer |= {"pictures": pictures + markup.message(training.report), "pictured": pictured}
        return answer | {"status": "".join(parts)}

    def _export(self, values: Values) -> dict[str, Any]:
        path = Path(tempfile.mkdtemp(dir=self._scratch.name), "tagloom.yaml")
        try:
            path.write_text(config_text(self._library.exported(values)), encoding="utf-8")
        except TagloomError as error:
            return {"filed": markup.message(str(error), "error")}
        return {"file": gr.update(value=str(path), visible=True), "filed": ""}

    def _import(self, values: Values) -> dict[str, Any]:
        try:
            imported = read_recipe(Path(str(getattr(values["import"], "name", values["import"]))), self._host.may_read)
        except TagloomError as error:
            return {"filed": markup.message(str(error.problem._replace(file="The settings file")), "error")}
        stored = imported.values()
        answer = {name: shown(name, stored.get(name, setting.default)) for name, setting in SETTINGS.items()}
        listed = {path: name for name, path in (self._host.checkpoints() | self._host.part_files()).items()}
        answer |= {name: listed.get(answer[name], answer[name]) for name in MODEL_FILES}
        kept = {name: gr.update() for name in ("data", "model") if not stored.get(name)}
        words = markup.message("The settings are loaded.", "done")
        if imported.not_honoured:
            words += markup.message(imported.verdict(), "warning")
        return answer | kept | {"filed": words}
