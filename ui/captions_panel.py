"""Pick a folder, and see each epoch's captions as training will use them."""

import base64
import io
import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from html import escape
from typing import Any

import gradio as gr

from ..engine.captions.draft import Fate, Role
from ..engine.captions.draw import read_pieces
from ..engine.dataset.caption_set import CaptionSet, Samples
from ..engine.dataset.dataset import Dataset
from ..engine.dataset.exposure import describe_exposure, measure_exposure
from ..engine.dataset.images import load_pixels
from ..engine.errors import TagloomError
from ..engine.settings import CAPTION_GROUPS, Setting, schema
from ..engine.settings.captions import RuleSettings
from .host import Host
from .widgets import Form, message, on_change

_PAGE_SIZE, _THUMBNAIL, _MAX_MESSAGES = 6, 144, 10
_EPOCH, _PAGE = Setting("epoch", int, 0, "", 0, 10**12), Setting("page", int, 1, "", 1)
_START = message("Type the path of a folder of images, and press Preview.")
_LEGEND = {
    "main": "main prompt",
    "kept": "kept",
    "shuffled": "shuffled",
    "tag": "in written order",
    "cut": "cut",
    "out": "dropped out",
}


_ROLES = {Role.MAIN: "main", Role.KEPT: "kept", Role.TAG: "tag", Role.SHUFFLED: "shuffled", Role.TAIL: "main"}


class CaptionsPanel:
    def __init__(self, host: Host, form: Form) -> None:
        self._form = form
        self._read = lru_cache(maxsize=2)(host.read_dataset)  # a change of the recipe redraws without reading again
        with gr.Row():
            folder = form.add(
                "data",
                gr.Textbox(
                    label="Image folder or dataset file",
                    info="Captions come from .txt or .yaml files named like the images, or from the images' names.",
                    max_lines=1,
                    scale=5,
                    elem_id="tagloom-data",
                ),
            )
            load = gr.Button("Preview", scale=1, elem_id="tagloom-load")
        with gr.Row():
            with gr.Column(scale=1):
                form.settings(
                    "shuffle_tags", "keep_tags", "weighted_shuffle", "max_tokens", "truncate", "balanced_order", "seed"
                )
                with gr.Accordion("Trigger and tag rules", open=False):
                    form.settings(*schema(RuleSettings))
                with gr.Accordion("Dropout, lines and wildcards", open=False):
                    form.settings("tag_dropout", "caption_dropout", "one_line", "wildcards")
                with gr.Accordion("Reading files", open=False):
                    form.settings("skip_bad_files", "caption_encoding", "caption_separator")
            with gr.Column(scale=2):
                with gr.Row():
                    form.add("epoch", gr.Slider(0, 100, 0, step=1, label="Epoch", scale=3, elem_id="tagloom-epoch"))
                    form.add("page", gr.Number(1, precision=0, label="Page", scale=1, elem_id="tagloom-page"))
                view = gr.HTML(_START, elem_id="tagloom-preview")
                count = gr.Button("Which tags are rarely seen?", elem_id="tagloom-count")
                counted = gr.HTML(elem_id="tagloom-exposure")
        inputs = form.inputs()
        count.click(self._count, inputs, counted)
        for trigger in (load.click, folder.submit):
            trigger(self._reload, inputs, [view, counted])
        typed = ("data", "caption_encoding", "caption_separator")  # not at every letter
        live = [form.widgets[name] for name in ("epoch", "page", *schema(*CAPTION_GROUPS)) if name not in typed]
        on_change(live, self._draw, inputs, [view, counted])

    def _reload(self, sent: Mapping[Any, Any]) -> tuple[str, str]:
        self._read.cache_clear()
        return self._draw(sent)

    def _draw(self, sent: Mapping[Any, Any]) -> tuple[str, str]:
        """The preview, and no count of tags: that was made with the earlier settings."""
        return self._show(sent, _page), ""

    def _count(self, sent: Mapping[Any, Any]) -> str:
        return self._show(sent, lambda captions, _: _exposure(captions))

    def _show(self, sent: Mapping[Any, Any], render: Callable[[CaptionSet, dict[str, Any]], str]) -> str:
        values = self._form.values(sent)
        if not values.get("data"):
            return _START
        try:
            return render(CaptionSet.from_settings(values, self._read), values)
        except TagloomError as error:
            return message(str(error), "error")


def _exposure(captions: CaptionSet) -> str:
    return message("\n".join(describe_exposure(measure_exposure(captions, 0, 10), most=15)), "table")


def _page(captions: CaptionSet, values: dict[str, Any]) -> str:
    epoch, page = _EPOCH.parse(values.get("epoch", 0)), _PAGE.parse(values.get("page", 1))
    examples = captions.dataset.examples
    pages = max(1, -(-len(examples) // _PAGE_SIZE))
    page = min(page, pages)
    samples, shown = captions.samples(epoch), range(len(examples))[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
    rows = "".join(_row(*captions.first_draw(samples, row)) for row in shown)
    legend = "".join(_chip(*entry) for entry in _LEGEND.items())
    title = f"{len(examples)} images. Epoch {epoch}, page {page} of {pages}."
    return f'{_problems(captions.dataset)}<div class="tagloom-title">{title} {legend}</div>{rows}'


def _problems(dataset: Dataset) -> str:
    found = [*((str(one), "error") for one in dataset.errors), *((str(one), "note") for one in dataset.warnings)]
    if len(found) > _MAX_MESSAGES:
        found[_MAX_MESSAGES:] = [(f"And {len(found) - _MAX_MESSAGES} more.", "note")]
    return "".join(message(*problem) for problem in found)


def _chip(kind: str, text: str) -> str:
    return f'<span class="tagloom-chip tagloom-{kind}">{escape(text)}</span>'


def _row(captions: CaptionSet, samples: Samples) -> str:
    name, path, *_ = captions.dataset.examples[0]
    try:
        picture = f'<img alt="" src="{_thumbnail(path, os.stat(path).st_mtime_ns)}">'
    except (TagloomError, OSError) as error:
        return message(str(error), "error")
    if not len(samples.rows):
        return f'<div class="tagloom-row">{picture}<small>{escape(name)} · not drawn in this epoch</small></div>'
    draft, limit = captions.draft(samples), captions.recipe.limit.max_tokens
    (draw,) = captions.read(samples, draft)
    chips = "".join(
        _chip({Fate.SEEN: _ROLES[role], Fate.DROPPED_OUT: "out"}.get(fate, "cut"), text)
        for text, role, fate in read_pieces(draft, 0)
    )
    facts = f"{escape(name)} · {draw.tokens} of {limit} tokens{' · the main prompt is cut short' * draw.shortened}"
    body = f'<div title="{escape(draw.caption)}">{chips or "(empty caption)"}</div><small>{facts}</small>'
    return f'<div class="tagloom-row">{picture}<div>{body}</div></div>'


@lru_cache(maxsize=256)
def _thumbnail(path: str, modified: int) -> str:
    """Inline, because Gradio serves files only from folders that it was told of at its start."""
    image, data = load_pixels(path, _THUMBNAIL), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(data, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
