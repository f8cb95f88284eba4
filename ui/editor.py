"""Editing the selected image's caption."""

from typing import Any

import gradio as gr

from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.editing.caption_files import Sidecars
from ..engine.dataset.views import Chip
from ..engine.errors import TagloomError
from ..engine.settings import DatasetSettings, Setting, schema
from . import markup
from .library import Library, Values
from .widgets import Form, in_turn

_IMAGE = Setting("The image", int, 1, "", -(10**9))
_FIELDS = "main tags tail stamp inherited save"


def selected(library: Library, values: Values) -> tuple[CaptionSet, int]:
    captions = library.captions(values)
    if not captions.dataset.examples:
        captions.accepted()  # names what is wrong with the files
    return captions, min(max(_IMAGE.parse(values.get("image", 1)), 1), len(captions.dataset.examples)) - 1


class Editor:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._form = form
        form.add("main", gr.Textbox, label="Main prompt", info="It always comes first.")
        info = "One a line. For a weight, write: green eyes * 3"
        form.add("tags", gr.Textbox, label="Tags", info=info, lines=4, max_lines=14)
        form.add("tail", gr.Textbox, label="Ending", info="It always comes last.", visible=False)
        form.add("inherited", gr.HTML)
        form.add("stamp", gr.State, ("", ""))  # the image that the fields belong to, and its files as they were
        with gr.Row():
            form.add("save", gr.Button, "Save caption", variant="primary")
            form.add("revert", gr.Button, "Revert")
        form.add("saved", gr.HTML)

    def wire(self, *after_saving: dict[str, Any]) -> dict[str, Any]:
        """Returns the call that fills it."""
        form = self._form
        inputs = [*schema(DatasetSettings), "image"]
        load = form.call(self._load, inputs, f"{_FIELDS} saved")
        form["revert"].click(**load)
        save = form.call(self._save, [*inputs, "main", "tags", "tail", "stamp"], f"{_FIELDS} saved")
        in_turn(form["save"].click(**save), *after_saving)
        return load

    def _sidecars(self, values: Values) -> Sidecars:
        captions, row = selected(self._library, values)
        return Sidecars.read(captions.dataset, captions.dataset.examples[row].path)

    def _load(self, values: Values) -> dict[str, Any]:
        try:
            files = self._sidecars(values)
        except (TagloomError, OSError) as error:
            fields = {"main": "", "tags": "", "tail": gr.update(value="", visible=False), "saved": ""}
            return fields | {"inherited": markup.message(str(error), "warning"), "save": gr.update(interactive=False)}
        own = files.own
        inherited = markup.chips(Chip(tag, "tag", "") for tag in files.inherited)
        notes = markup.message("Inherited from folder files, and not saved here:") + inherited if inherited else ""
        return {
            "main": own.main,
            "tags": files.tag_lines,
            "tail": gr.update(value=own.tail, visible=bool(own.tail)),
            "stamp": (files.image, files.stamp),
            "inherited": notes
            + markup.message(("Saving joins the file's lines into one." if own.lines else ""), "warning"),
            "save": gr.update(interactive=True),
            "saved": "",
        }

    def _save(self, values: Values) -> dict[str, Any]:
        try:
            files = self._sidecars(values)
            (image, stamp) = values["stamp"]
            if image != files.image:
                raise TagloomError("This text belongs to another image", "Press Revert, then edit again.")
            done = files.save(files.edited(*(values.get(name, "") for name in ("main", "tags", "tail"))), stamp)
        except (TagloomError, OSError) as error:
            return {"saved": markup.message(str(error), "error")}
        self._library.forget(pictures=False)
        return self._load(values) | {"saved": markup.message(done, "done")}
