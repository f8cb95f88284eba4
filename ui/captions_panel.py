"""Pick a folder, and see each epoch's captions as training will use them."""

import base64
import io
import os
from collections.abc import Mapping
from functools import lru_cache
from html import escape
from typing import Any

import gradio as gr

from ..engine.captions.draft import Fate, Role
from ..engine.captions.draw import Draw
from ..engine.captions.recipe import Recipe
from ..engine.dataset.caption_set import CaptionSet
from ..engine.dataset.dataset import Dataset
from ..engine.dataset.folder import read_dataset
from ..engine.dataset.images import load_pixels
from ..engine.errors import TagloomError
from ..engine.settings import CAPTION_GROUPS, DatasetSettings, Setting, schema
from .host import Host
from .widgets import Form, message, on_change

_PAGE_SIZE, _THUMBNAIL, _MAX_MESSAGES = 6, 144, 10
_EPOCH, _PAGE = Setting("epoch", int, 0, "", 0, 10**12), Setting("page", int, 1, "", 1)
_START = message("Type the path of a folder of images, and press Preview.")
_LEGEND = {"main": "main prompt", "kept": "kept", "shuffled": "shuffled", "tag": "in written order", "cut": "cut"}


class CaptionsPanel:
    def __init__(self, host: Host, form: Form) -> None:
        self._host, self._form = host, form
        self._read = lru_cache(maxsize=2)(read_dataset)  # a change of the recipe redraws without reading again
        with gr.Row():
            folder = form.add(
                "data",
                gr.Textbox(
                    label="Image folder",
                    info="Captions come from .txt or .yaml files named like the images, or from the images' names.",
                    max_lines=1,
                    scale=5,
                    elem_id="tagloom-data",
                ),
            )
            load = gr.Button("Preview", scale=1, elem_id="tagloom-load")
        with gr.Row():
            with gr.Column(scale=1):
                form.settings("shuffle_tags", "keep_tags", "weighted_shuffle", "max_tokens", "truncate", "seed")
                with gr.Accordion("Reading files", open=False):
                    form.settings("skip_bad_files", "caption_encoding", "caption_separator")
            with gr.Column(scale=2):
                with gr.Row():
                    form.add("epoch", gr.Slider(0, 100, 0, step=1, label="Epoch", scale=3, elem_id="tagloom-epoch"))
                    form.add("page", gr.Number(1, precision=0, label="Page", scale=1, elem_id="tagloom-page"))
                view = gr.HTML(_START, elem_id="tagloom-preview")
        inputs = form.inputs()
        for trigger in (load.click, folder.submit):
            trigger(self._reload, inputs, view)
        typed = ("data", "caption_encoding", "caption_separator")  # not at every letter
        live = [form.widgets[name] for name in ("epoch", "page", *schema(*CAPTION_GROUPS)) if name not in typed]
        on_change(live, self._draw, inputs, view)

    def _reload(self, sent: Mapping[Any, Any]) -> str:
        self._read.cache_clear()
        return self._draw(sent)

    def _draw(self, sent: Mapping[Any, Any]) -> str:
        values = self._form.values(sent)
        if not values.get("data"):
            return _START
        try:
            self._host.check_dataset_path(values["data"])
            captions = CaptionSet(self._read(DatasetSettings.pick(values)), Recipe.from_settings(values))
            return _page(captions, _EPOCH.parse(values.get("epoch", 0)), _PAGE.parse(values.get("page", 1)))
        except TagloomError as error:
            return message(str(error), "error")


def _page(captions: CaptionSet, epoch: int, page: int) -> str:
    examples = captions.dataset.examples
    pages = max(1, -(-len(examples) // _PAGE_SIZE))
    page = min(page, pages)
    shown = examples[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
    firsts = {draw.image: draw for draw in captions.only(shown).preview(epoch) if draw.repeat == 0}
    limit = captions.recipe.limit.max_tokens
    rows = "".join(_row(example.name, example.path, firsts.get(example.name), limit) for example in shown)
    legend = "".join(_chip(*entry) for entry in _LEGEND.items())
    title = f"{len(examples)} images. Epoch {epoch}, page {page} of {pages}."
    return f'{_problems(captions.dataset)}<div class="tagloom-title">{title} {legend}</div>{rows}'


def _problems(dataset: Dataset) -> str:
    found = [*((text, "error") for text in dataset.errors), *((text, "note") for text in dataset.warnings)]
    if len(found) > _MAX_MESSAGES:
        found[_MAX_MESSAGES:] = [(f"And {len(found) - _MAX_MESSAGES} more.", "note")]
    return "".join(message(*problem) for problem in found)


def _chip(kind: str, text: str) -> str:
    return f'<span class="tagloom-chip tagloom-{kind}">{escape(text)}</span>'


def _row(name: str, path: str, draw: Draw | None, limit: int) -> str:
    try:
        picture = f'<img alt="" src="{_thumbnail(path, os.stat(path).st_mtime_ns)}">'
    except (TagloomError, OSError) as error:
        return message(str(error), "error")
    if not draw:
        return f'<div class="tagloom-row">{picture}<small>{escape(name)} · not drawn in this epoch</small></div>'
    chips = "".join(
        _chip(Role(role).name.lower() if fate == Fate.SEEN else "cut", text) for text, role, fate in draw.pieces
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
