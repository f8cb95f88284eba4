"""Saving the form as the command line's settings file, and filling it from one or from a recipe."""

import tempfile
from pathlib import Path, PureWindowsPath
from typing import Any

import gradio as gr

from ..engine.errors import TagloomError
from ..engine.importers.reading import SUFFIXES, read_recipe
from ..engine.runs.setup import free_folder
from ..engine.settings import SETTINGS, schema
from ..engine.settings.config import config_text
from ..engine.settings.training_groups import ImportSettings
from . import markup
from .library import MODEL_FILES, Library, Values
from .widgets import Form, in_turn

_KINDS = "Tagloom's YAML, another trainer's recipe, or a trained LoRA."


class SettingsFile:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._host = library.host
        self._form = form
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        with gr.Accordion("Settings file or recipe", open=False):
            gr.HTML(markup.message(_KINDS))
            with gr.Row():
                form.add("export", gr.Button, "Save settings")
                form.add("import", gr.UploadButton, "Load settings", file_types=list(SUFFIXES))
            form.add("file", gr.File, label="Click to download", visible=False, interactive=False)
            form.add("filed", gr.HTML)
            form.add("exported", gr.State)  # what the widgets held when the offered file was written
            form.add("imported", gr.State)
            form.settings(*schema(ImportSettings))

    def wire(self, *after_loading: dict[str, Any]) -> None:
        form = self._form
        form["export"].click(**form.call(self._export, [*SETTINGS, "name"], "file filed exported"))
        withdrawing = form.call(_withdraw_outdated_file, [*SETTINGS, "name", "exported"], "file exported")
        form.on_each_change([*SETTINGS, "name"], withdrawing)
        loading = form.call(self._import, ["import"], " ".join([*SETTINGS, "name filed imported"]))
        in_turn(form["import"].upload(**loading), *after_loading)

    def _export(self, values: Values) -> dict[str, Any]:
        path = Path(tempfile.mkdtemp(dir=self._scratch.name), "tagloom.yaml")
        try:
            exported = self._library.exported(values)
            exported["out"] = free_folder(self._host.runs, exported["out"].name)
            path.write_text(config_text(exported), encoding="utf-8")
        except TagloomError as error:
            return {"filed": markup.message(str(error), "error")}
        return {"file": gr.update(value=str(path), visible=True), "filed": "", "exported": values}

    def _import(self, values: Values) -> dict[str, Any]:
        try:
            imported = read_recipe(Path(str(getattr(values["import"], "name", values["import"]))), self._host.may_read)
        except TagloomError as error:
            return {"filed": markup.message(str(error.problem._replace(file="The settings file")), "error")}
        stored = imported.values()
        if (
            stored.get("mode") == "full" and stored.get("preset", "none") != "none"
        ):  # it is what those presets mean then
            stored |= {"preset": "full", "mode": None}
        answer = self._form.showing({name: stored.get(name, setting.default) for name, setting in SETTINGS.items()})
        answer["imported"] = dict(answer)
        listed = {path: name for name, path in (self._host.checkpoints() | self._host.part_files()).items()}
        answer |= {name: listed.get(answer[name], answer[name]) for name in MODEL_FILES}
        answer |= {name: gr.update() for name in ("data", "model") if not stored.get(name)}
        if stored.get("out"):
            answer["name"] = PureWindowsPath(stored["out"]).name  # it takes either slash
        words = markup.message(f"The settings are loaded. {imported.heading()}", "done")
        if imported.tied_to_data:
            words += markup.message(imported.describe_ties(), "warning")
        if imported.not_honoured:
            words += markup.message(imported.verdict(), "warning")
        return answer | {"filed": words}


def _withdraw_outdated_file(values: Values) -> dict[str, Any]:
    """Gradio 6 reports changes late, and also for a widget that has only been unfolded."""
    current = dict(values)
    exported = current.pop("exported", None)
    if exported is None or exported == current:
        return {}
    return {"file": gr.update(visible=False), "exported": None}
