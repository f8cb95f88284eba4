"""Editing the selected image's caption. Text that is not saved stays while the user looks at other images."""

import json
import os
from typing import Any, NamedTuple

import gradio as gr

from ..engine.dataset.editing.caption_files import CaptionFiles, Sidecars
from ..engine.dataset.editing.fields import (
    Fields,
    broken_file,
    fields_of,
    inherited_tags,
    save_fields,
    save_source,
    sharing_images,
    stamp_of,
)
from ..engine.dataset.views import Chip
from ..engine.errors import TagloomError
from ..engine.settings import DatasetSettings, schema
from . import markup
from .library import Library, Values
from .widgets import Form

_TEXTS = ("main", "tags", "tail", "source")
_OUTPUTS = f"{' '.join(_TEXTS)} held inherited unsaved save saved"


class _Held(NamedTuple):
    """It lives in the page, so that it always belongs to the fields that come with it."""

    image: str
    stamp: str  # of its files when the editing began
    loaded: list[str]
    drafts: dict[str, Any]  # the stamp and the texts, by image

    @classmethod
    def of(cls, values: Values) -> "_Held":
        if values.get("held"):
            held = cls(*json.loads(values["held"]))
        else:
            held = cls("", "", [], {})
        held.drafts.pop(held.image, None)
        if held.image and (typed := [values.get(name, "") for name in _TEXTS]) != held.loaded:
            held.drafts[held.image] = [held.stamp, typed]
        return held


class Editor:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._form = form
        form.add("main", gr.Textbox, label="Main prompt", info="It always comes first.")
        info = "One a line. For a weight, write: green eyes * 3"
        form.add("tags", gr.Textbox, label="Tags", info=info, lines=4, max_lines=14)
        form.add("tail", gr.Textbox, label="Ending", info="It always comes last.", visible=False)
        form.add("source", gr.Textbox, label="Its YAML file, which cannot be read", lines=8, visible=False)
        form.add("inherited", gr.HTML)
        with gr.Row():
            form.add("save", gr.Button, "Save caption", variant="primary")
            form.add("revert", gr.Button, "Revert")
        form.add("saved", gr.HTML)

    def add_notice(self) -> None:
        """Outside the fold that the rest is in."""
        self._form.add("unsaved", gr.HTML)
        self._form.add("held", gr.Textbox, visible=False)

    def wire(self) -> dict[str, Any]:
        """Returns the call that fills it."""
        form = self._form
        inputs = [*schema(DatasetSettings), "image", "held", *_TEXTS]
        form["revert"].click(**form.call(self._revert, inputs, f"{_OUTPUTS} revision image"))
        form["save"].click(**form.call(self._save, inputs, f"{_OUTPUTS} revision image"))
        return form.call(lambda values: self._load(values, _Held.of(values)), inputs, _OUTPUTS)

    def _sidecars(self, values: Values) -> Sidecars:
        shelf = self._library.shelf(values)
        return CaptionFiles(shelf.dataset).of(shelf.examples[shelf.row(values.get("image", 1))].path)

    def _load(self, values: Values, held: _Held) -> dict[str, Any]:
        try:
            files = self._sidecars(values)
            stamp = stamp_of(files)
            broken = broken_file(files)
            if broken:
                loaded = ["", "", "", broken.text.replace("\r\n", "\n")]
            else:
                loaded = [*fields_of(files), ""]
            notes = "" if broken else _notes(files)
        except (TagloomError, OSError) as error:
            warning = markup.message(markup.within(values.get("data"), str(error)), "warning")
            emptied = _showing(_Held("", "", [""] * 4, held.drafts), [""] * 4)
            return emptied | {"inherited": warning, "save": gr.update(interactive=False), "saved": ""}
        if (files.image, stamp) == (held.image, held.stamp):  # the user may be typing
            return {"inherited": notes}
        stamp, texts = held.drafts.get(files.image, (stamp, loaded))
        answer = _showing(_Held(files.image, stamp, loaded, held.drafts), texts)
        return answer | {"inherited": notes, "save": gr.update(interactive=True), "saved": ""}

    def _revert(self, values: Values) -> dict[str, Any]:
        return self._after_writing(values, "")

    def _save(self, values: Values) -> dict[str, Any]:
        held = _Held.of(values)
        *fields, source = (values.get(name, "") for name in _TEXTS)
        try:
            files = self._sidecars(values)
            if held.image != files.image:
                raise TagloomError("This text belongs to another image", "Go back to it, or press Revert.")
            if held.loaded[-1]:
                done = save_source(files, source, held.stamp)
            else:
                done = save_fields(files, Fields(*fields), held.stamp)
        except (TagloomError, OSError) as error:
            return {"saved": markup.message(markup.within(values.get("data"), str(error)), "error")}
        return self._after_writing(values, done)

    def _after_writing(self, values: Values, words: str) -> dict[str, Any]:
        held = _Held.of(values)
        held.drafts.pop(held.image, None)
        self._library.wrote()
        number = self._number_of(values, held.image)  # a mended image takes its place among the others
        answer = self._load({**values, "image": number}, held._replace(stamp=""))
        if number != values.get("image"):
            answer["image"] = number
        return answer | {"saved": markup.message(words, "done"), "revision": str(self._library.revision)}

    def _number_of(self, values: Values, image: str) -> object:
        try:
            paths = [example.path for example in self._library.shelf(values).examples]
            if paths[self._library.shelf(values).row(values.get("image", 1))] == image:
                return values.get("image", 1)
            return paths.index(image) + 1
        except (TagloomError, OSError, ValueError):
            return values.get("image", 1)


def _showing(held: _Held, texts: list[str]) -> dict[str, Any]:
    is_broken = bool(held.loaded[-1])
    visible = (not is_broken, not is_broken, bool(held.loaded[2]), is_broken)
    answer = {name: gr.update(value=text, visible=on) for name, text, on in zip(_TEXTS, texts, visible, strict=True)}
    names = ", ".join(os.path.basename(image) for image in held.drafts if image != held.image)
    notice = ""
    if names:
        notice = f"Not saved yet: your changes to {names}. Go back there to save them."
    return answer | {"held": json.dumps(held), "unsaved": markup.message(notice, "warning")}


def _notes(files: Sidecars) -> str:
    notes = ""
    if inherited := markup.chips(Chip(tag, "tag", "") for tag in inherited_tags(files)):
        notes += markup.message("Inherited from folder files, and not saved here:") + inherited
    if others := sharing_images(files):
        notes += markup.message(f"This caption is also that of {', '.join(others)}. Saving changes both.", "warning")
    return notes
