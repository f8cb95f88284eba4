"""One image's caption as training will use it, epoch by epoch, and each tag's chance of being seen."""

import os
from functools import partial
from typing import Any, NamedTuple

import gradio as gr

from ..engine.captions.recipe import CaptionRecipe
from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.exposure import exposure_verdict, measure_exposure
from ..engine.dataset.views import own_exposure, show_draw, thumbnail, typed_caption
from ..engine.errors import TagloomError
from ..engine.settings import CAPTION_GROUPS, SETTINGS, DatasetSettings, Setting, schema
from ..engine.settings.captions import RECIPE_GROUPS, RuleSettings
from ..engine.settings.config import EPOCH
from . import markup
from .browsing import FILTERS
from .editor import Editor
from .library import Library, Values
from .widgets import Form

_EPOCHS = Setting("Epochs shown", int, 3, "", 1, 12)
_COUNTED_DRAWS = 20_000
_TAGS_SHOWN = 25


class CaptionCalls(NamedTuple):
    """The calls that show the panel's parts anew."""

    preview: dict[str, Any]
    editor: dict[str, Any]
    exposure: dict[str, Any]


class CaptionsPanel:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._form = form
        with gr.Row():
            with gr.Column(scale=1):
                form.settings("shuffle_tags", "keep_tags", "weighted_shuffle", "max_tokens")
                with gr.Accordion("Trigger and tag rules", open=False):
                    form.settings(*schema(RuleSettings))
                with gr.Accordion("Dropout, lines and wildcards", open=False):
                    form.settings("tag_dropout", "caption_dropout", "one_line", "wildcards")
                with gr.Accordion("Cutting and seed", open=False):
                    form.settings("truncate", "balanced_order", "tokenizer", "seed")
            with gr.Column(scale=3):
                with gr.Row():
                    form.add("image", gr.Number, 1, precision=0, label="Image", scale=1, min_width=90)
                    form.add("epoch", gr.Slider, 0, 100, 0, step=1, label="Epoch", scale=3)
                    form.add("shown", gr.Slider, 1, 12, 3, step=1, label="Epochs shown", scale=2)
                with gr.Row():
                    form.add("previous", gr.Button, "Previous image", size="sm")
                    form.add("next", gr.Button, "Next image", size="sm")
                form.add("preview", gr.HTML)
                with form.add("editing", gr.Accordion, "Edit this caption", open=False):
                    self._editor = Editor(library, form)
                self._editor.add_notice()
                with gr.Accordion("Try any caption, without a dataset", open=False):
                    example = "a tram, red livery, overcast\n\nOr YAML, with main_prompt: and tags:"
                    form.add("scratch", gr.Textbox, label="Caption or YAML", placeholder=example, lines=4)
                    form.add("tried", gr.HTML)
                with gr.Row():
                    form.add("chances", gr.HTML)
                    form.add("exposure", gr.HTML)

    def wire(self) -> CaptionCalls:
        form = self._form
        settings = [*schema(*CAPTION_GROUPS), "model", "preset"]
        preview = form.call(self.preview, [*settings, "image", "epoch", "shown", "scratch"], "preview chances tried")
        exposure = form.call(self._exposure, settings, "exposure")
        reload = self._editor.wire()
        form.on_change(schema(*RECIPE_GROUPS), preview, exposure)
        form.on_change(["epoch", "shown", "scratch"], preview)
        form.on_change(["image"], preview, reload)
        for name, step in (("previous", -1), ("next", 1)):
            form[name].click(**form.call(partial(self._turn, step), [*SETTINGS, *FILTERS, "image"], "image"))
        return CaptionCalls(preview, reload, exposure)

    def preview(self, values: Values) -> dict[str, Any]:
        def of_image() -> str:
            shelf = self._library.shelf(values)
            row = shelf.row(values.get("image", 1))
            example = shelf.examples[row]
            head = markup.head(thumbnail(example.path, 320), f"{example.name} ({row + 1} of {len(shelf.examples)})")
            if row >= len(shelf.dataset.examples):
                stem = os.path.splitext(example.path)[0] + "."
                errors = "\n".join(str(error) for error in shelf.dataset.errors if error.file.startswith(stem))
                return head + markup.message(markup.within(values.get("data"), errors), "error")
            captions = self._library.captions(values)
            answer["chances"] = _chances(captions, row, "In this image")
            return head + _draws(captions, row, values)

        def of_scratch() -> str:
            reading = DatasetSettings.pick(values)
            dataset = typed_caption(values["scratch"], reading.caption_separator, reading.keep_sentences)
            captions = self._library.counted(CaptionSet(dataset, CaptionRecipe.from_settings(values)), values)
            warnings = "".join(markup.message(str(warning), "warning") for warning in dataset.warnings)
            return warnings + _draws(captions, 0, values) + _chances(captions, 0, "In this caption")

        answer = {"chances": "", "tried": ""}
        if values.get("scratch", "").strip():
            answer["tried"] = markup.attempt(of_scratch)
        return {"preview": markup.attempt(of_image, values.get("data"))} | answer

    def _exposure(self, values: Values) -> dict[str, Any]:
        try:
            captions = self._library.captions(values)
            epochs = min(int(_COUNTED_DRAWS // max(captions.multiplies.sum(), 1)) or 1, 50)
            found = measure_exposure(captions, 0, epochs)
        except (TagloomError, OSError):  # the preview says why
            return {"exposure": ""}
        verdict, whole = (
            markup.with_labels("\n".join(exposure_verdict(found, most))) for most in (20, len(found.tags))
        )
        folded = "" if whole == verdict else markup.message(whole)
        verdict = markup.message(verdict) + markup.folded("All of them", folded)
        chart = markup.exposure(found.tags[:_TAGS_SHOWN], True)
        return {"exposure": f"<h3>In the dataset, rarest first</h3>{verdict}{chart}"}

    def _turn(self, step: int, values: Values) -> dict[str, Any]:
        try:
            row = self._library.shelf(values).row(values.get("image", 1))
            shown = self._library.shown_rows(values)[::step]
        except (TagloomError, OSError):  # the preview says why
            return {}
        further = (other for other in shown if (other - row) * step > 0)
        return {"image": next(further, shown[0]) + 1} if shown else {}


def _draws(captions: CaptionSet, row: int, values: Values) -> str:
    first = EPOCH.parse(values.get("epoch", 0))
    count = _EPOCHS.parse(values.get("shown", 3))
    return "".join(markup.draw(show_draw(captions, row, epoch)) for epoch in range(first, first + count))


def _chances(captions: CaptionSet, row: int, title: str) -> str:
    tags = sorted(own_exposure(captions, row).tags, key=lambda tag: tag.mean_position or 1e9)
    words = markup.message("How often each tag is seen, and its usual place among the tags.")
    if tags:
        return f"<h3>{title}</h3>{words}{markup.exposure(tags[:200])}"
    return ""
