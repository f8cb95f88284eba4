"""The dataset as a gallery, with the check's report and the buckets."""

from collections.abc import Iterable
from typing import Any

import gradio as gr
from PIL import Image

from ..engine.ahead import ahead
from ..engine.dataset.dataset import Example
from ..engine.dataset.images.buckets import Framing
from ..engine.dataset.search import PROBLEMS, matching_rows
from ..engine.dataset.survey import THREADS
from ..engine.dataset.views import thumbnail
from ..engine.errors import TagloomError
from ..engine.settings import SETTINGS, Setting
from . import markup
from .library import Library, Values
from .widgets import Form

_PAGE_SIZE = 24
_SIDE = 192
_EVERY = "all images"
_PAGE = Setting("The page", int, 1, "", -(10**9))


class DatasetPanel:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._form = form
        with gr.Row():
            with gr.Column(scale=2):
                with gr.Row():
                    form.add("find", gr.Textbox, label="With the tag or name", max_lines=1, scale=2)
                    form.add("problem", gr.Dropdown, [_EVERY, *PROBLEMS], value=_EVERY, label="Show", scale=2)
                    form.add("page", gr.Number, 1, precision=0, label="Page", scale=1, min_width=80)
                form.add("paging", gr.HTML)
                form.add("gallery", gr.Gallery, show_label=False, columns=6, object_fit="contain", allow_preview=False)
                form.add("rows", gr.State, [])
                form.add("tiled", gr.State)  # what the gallery holds, so that it is not sent again
            with gr.Column(scale=1):
                form.add("report", gr.HTML, markup.message(
                    "Type the path of your image folder above and press Load, or try the demo.\n\n"
                    "Then see each caption in Captions, and press Start in Train."
                ))  # fmt: skip
                with gr.Accordion("Reading files", open=False):
                    form.settings(
                        "skip_bad_files", "caption_encoding", "caption_extension", "caption_separator", "keep_sentences"
                    )
                with gr.Accordion("Balance and regularisation images", open=False):
                    form.settings("balance_folders", "regularisation_data", "regularisation_weight")

    def wire(self) -> list[dict[str, Any]]:
        """Returns the calls that show it anew."""
        form = self._form
        inputs = [*SETTINGS, "find", "problem", "page", "tiled"]
        gallery = form.call(self.gallery, inputs, "gallery tiled rows paging")
        form.on_change(["find", "problem", "page"], gallery)
        return [gallery, form.call(self._report, SETTINGS, "report"), gallery]  # crops are known after the check

    def _report(self, values: Values) -> dict[str, Any]:
        def render() -> str:
            check = self._library.check(values)
            summary, *problems = check.summary(most=3)
            buckets = check.facts["buckets"]
            count = max(check.facts["images"], 1)
            chart = markup.shares(
                (f"{b['width']} × {b['height']}", b["images"] / count, str(b["images"])) for b in buckets
            )
            lines = (markup.message(line, "error" if line.startswith("Error") else "warning") for line in problems)
            return f"{markup.message(summary)}<h3>Buckets at {check.resolution} px</h3>{chart}{''.join(lines)}"

        return {"report": markup.attempt(render)} if values.get("data") else {}

    def gallery(self, values: Values) -> dict[str, Any]:
        try:
            examples = self._library.captions(values).dataset.examples
            kind = PROBLEMS.get(values.get("problem", ""))
            check = self._library.check(values) if self._library.has_checked or kind is not None else None
            rows = matching_rows(examples, check, values.get("find", ""), kind)
            pages = max(1, -(-len(rows) // _PAGE_SIZE))
            page = min(max(_PAGE.parse(values.get("page", 1)), 1), pages)
        except (TagloomError, OSError):  # the report says why
            return {"gallery": [], "tiled": None, "rows": [], "paging": ""}
        shown = rows[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
        words = f"{len(rows)} of {len(examples)} images, page {page} of {pages}."
        hint = " Click one to see its caption. What is dimmed is cropped off." if rows else ""
        pairs = [(examples[row], check.framing_of(examples[row].path) if check else None) for row in shown]
        tiled = self._library.loads, [(example.path, example.name, framing) for example, framing in pairs]
        tiles = {"gallery": _tiles(pairs), "tiled": tiled} if values.get("tiled") != tiled else {}
        return tiles | {"rows": shown, "paging": markup.message(words + hint)}


def _tiles(pairs: Iterable[tuple[Example, Framing | None]]) -> list[tuple[Image.Image, str]]:
    def tile(pair: tuple[Example, Framing | None]) -> tuple[Image.Image, str]:
        example, framing = pair
        try:
            return thumbnail(example.path, _SIDE, framing), example.name
        except TagloomError:
            return Image.new("RGB", (_SIDE, _SIDE), "#b91c1c"), f"Broken: {example.name}"

    return list(ahead(tile, pairs, THREADS, _PAGE_SIZE))
