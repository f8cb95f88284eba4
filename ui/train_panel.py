"""Pick a checkpoint and a preset, press Start, and watch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gradio as gr

from ..engine.dataset.length import describe_length, planned_steps
from ..engine.errors import TagloomError
from ..engine.files import safe_name
from ..engine.runs.account import Account
from ..engine.runs.advice import describe_plan, diagnose
from ..engine.runs.run import Run
from ..engine.runs.setup import free_folder
from ..engine.settings import SETTINGS, TrainSettings, schema
from ..engine.settings.config import sizes_at_odds
from ..engine.settings.training_groups import TRAIN_GROUPS, BucketSettings
from . import markup
from .library import PART_FILES, Library, Values
from .path_picker import PathPicker
from .settings_file import SettingsFile
from .training import Source
from .widgets import Form, in_turn

_PRESETS = [("Character LoRA", "character"), ("Style LoRA", "style"), ("Full fine-tune", "full"), ("None", "none")]
_RESUMING = "Press Resume to go on with the images and settings that it began with. The form is only for Start."
_SIZES = ("fixed_size", "max_bucket_side")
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
        with gr.Row():
            with gr.Column(scale=2):
                self._choices()
                for title, group in TRAIN_GROUPS.items():
                    with gr.Accordion(title, open=False):
                        self._part_lists(*(name for name in schema(group) if name in PART_FILES))
                        form.settings(*(name for name in schema(group) if name not in form.widgets))
                self._file = SettingsFile(library, form)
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
            PathPicker(form, "model", (".safetensors", ".ckpt"))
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
        length = form.call(self._length, [*SETTINGS, "name"], "length")
        status = form.call(self._status, ["pictured"], outputs)
        form.on_change([*_LENGTH, "name", "turn"], length)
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
        self._file.wire(*after_loading, length)
        form["preset"].input(**form.call(_fitting_mode, ["preset", "mode"], "mode"))
        for name, unfold, folded in (("steps", _without_epochs, ("epochs",)), ("resolution", _fitting_sizes, _SIZES)):
            outputs = " ".join(folded)
            form[name].input(**form.call(unfold, [name, *folded], outputs))
            pasted = partial(_over_a_recipe, name, unfold)  # pasting is no input to Gradio 6
            form.on_change([name], form.call(pasted, [name, *folded, "imported"], outputs))
        return [length, status]

    def pulse(self) -> str:
        """Changes whenever the status would."""
        training = self._training
        progress = self._training.progress
        counts = progress and (progress.describe(), len(progress.samples), len(progress.notes))
        is_there = training.run and training.run.exists() and (True, training.run.has_result())
        return f"{id(training.run)} {is_there} {counts} {training.busy} {training.stopping}"

    def start(self, source: Source) -> None:
        try:
            self._training.start(source)
        except TagloomError as error:
            gr.Warning(str(error))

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
        def lines() -> list[str]:
            job, passed_over = self._library.job(values)
            return [*describe_plan(job), *passed_over]

        return self._advice("a plan", lines)

    def _doctor(self, _: Values) -> dict[str, Any]:
        return self._advice("the doctor", diagnose)

    def _advice(self, title: str, lines: Callable[[], list[str]]) -> dict[str, Any]:
        def render() -> str:
            with self._host.gpu.taken(title), self._host.lending_gpu():
                return markup.message("\n".join(lines()))

        return {"advice": markup.attempt(render)}

    def _length(self, values: Values) -> dict[str, Any]:
        def render() -> str:
            check = self._library.check(values)
            settings = self._library.completed(values)
            check.captions.accepted()
            length = describe_length(check.plan, settings, planned_steps(check.plan, settings))
            return markup.message(f"Start trains on {check.facts['images']} images. {length}")

        taken = markup.attempt(lambda: markup.message(self._taken(safe_name(values.get("name", ""))), "warning"))
        return {"length": markup.attempt(render) + taken}

    def _taken(self, name: str) -> str:
        free = free_folder(self._host.runs, name).name
        if free == name or self._training.busy:
            return ""
        words = f"The name {name} is taken, so Start trains a new run from step 0, as {free}."
        run = Run(self._host.runs / name)
        if run.exists() and (account := Account.read(run)).status in ("stopped", "failed"):
            return f"{words} {name} stopped at step {account.saved_step} of {account.last_step}: go on with it in Runs."
        return words

    def _status(self, values: Values) -> dict[str, Any]:
        training = self._training
        progress = training.progress
        run = training.run
        busy = training.busy
        if run and not busy and not run.exists():  # its folder was moved or deleted
            run = progress = None
        account = Account(run, progress) if run and progress else None
        resumable = bool(account and not busy and account.status != "finished")
        usable = {"train": not busy, "stop": busy, "resume": resumable}
        answer: dict[str, Any] = {name: gr.update(interactive=on) for name, on in usable.items()}
        answer["resume"]["value"] = f"Resume {run.folder.name}" if run and resumable else "Resume"
        if not progress:
            return answer | {"status": "", "pictures": "", "pictured": None}
        if account and not busy:
            words = account.describe()
        else:
            words = progress.describe()
        failed = progress.status == "failed" or bool(account and account.status == "failed" and not busy)
        parts = []
        if run:
            parts.append(markup.heading(run.folder.name))
        if busy:
            parts.append(markup.bar(progress.done / max(progress.total, 1)))
        parts.append(markup.message(words, "error" if failed else "note"))
        if training.stopping:
            parts.append(markup.message("Saving and stopping…"))
        if resumable:
            parts.append(markup.message(_RESUMING))
        if account and account.result:
            parts.append(markup.message(training.outcome, "done"))
        parts += map(markup.message, progress.notes)
        if account:
            parts += map(markup.message, account.describe_best())
            parts.append(markup.curves(account))
        if values.get("pictured") != (pictured := f"{run} {len(progress.samples)} {busy}"):  # pictures are sent once
            pictures = ""
            if account:
                pictures = markup.attempt(lambda: markup.samples(account))
            answer |= {"pictures": pictures + markup.message(training.report), "pictured": pictured}
        return answer | {"status": "".join(parts)}


def _fitting_mode(values: Values) -> dict[str, Any]:
    """Mode is folded away, so it must not overrule the preset that was just picked."""
    is_at_odds = values["preset"] != "none" and (values["preset"] == "full") != (values["mode"] == "full")
    return {"mode": "auto"} if is_at_odds else {}


def _over_a_recipe(name: str, unfold: Callable[[Values], dict[str, Any]], values: Values) -> dict[str, Any]:
    """Loading changes the widget too. So only a value that is not the file's counts, and only the file's give way."""
    imported = values.get("imported", {})
    if values.get(name) == imported.get(name):
        return {}
    return {other: value for other, value in unfold(values).items() if values.get(other) == imported.get(other)}


def _without_epochs(values: Values) -> dict[str, Any]:
    """Epochs is folded away, so it must not end the run before the steps that were just typed."""
    if str(values.get("steps", "")).strip():
        return {"epochs": ""}
    return {}


def _fitting_sizes(values: Values) -> dict[str, Any]:
    """Nor must a folded size overrule the resolution that was just typed."""
    try:
        parsed = {name: SETTINGS[name].parse(values.get(name)) for name in ("resolution", *_SIZES)}
    except TagloomError:  # it is half typed
        return {}
    if not parsed.get("resolution"):
        return {}
    return dict.fromkeys(sizes_at_odds(parsed, parsed["resolution"]), "")
