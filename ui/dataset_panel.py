"""The dataset as a gallery, with the check's report and the buckets."""

import math
import posixpath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gradio as gr
from PIL import Image

from ..engine.ahead import ahead
from ..engine.dataset.checks.check import by_kind
from ..engine.dataset.dataset import Example
from ..engine.dataset.images.buckets import Framing
from ..engine.dataset.search import PROBLEMS
from ..engine.dataset.survey import THREADS
from ..engine.dataset.views import thumbnail
from ..engine.errors import Problem, TagloomError
from ..engine.settings import SETTINGS, Setting
from . import markup
from .browsing import FILTERS
from .library import Library, Values
from .tag_tools import TagTools
from .widgets import Form

_PAGE_SIZE = 24
_SIDE = 192
_EVERY = "all images"
_EVERY_FOLDER = "all folders"
_TAGS_LISTED = 400
_PROBLEMS_LISTED = 500
_TAG_ORDERS: dict[str, Callable[[str, int], Any]] = {
    "commonest first": lambda tag, count: (-count, tag),
    "rarest first": lambda tag, count: (count, tag),
    "A to Z": lambda tag, _: tag.lower(),
}
READING = ("caption_encoding", "caption_extension", "caption_separator", "keep_sentences")
_PAGE = Setting("The page", int, 1, "", -(10**9))


class DatasetPanel:
    def __init__(self, library: Library, form: Form) -> None:
        self._library = library
        self._form = form
        with gr.Row():
            with gr.Column(scale=2):
                with gr.Row():
                    example = "cat, * hair, not hat, file: 012"
                    form.add("find", gr.Textbox, label="With the tags", placeholder=example, max_lines=1, scale=3)
                    form.add(
                        "subfolder",
                        gr.Dropdown,
                        [_EVERY_FOLDER],
                        value=_EVERY_FOLDER,
                        label="In",
                        allow_custom_value=True,
                        scale=2,
                    )
                    form.add("problem", gr.Dropdown, [_EVERY, *PROBLEMS], value=_EVERY, label="Show", scale=2)
                    form.add("page", gr.Number, 1, precision=0, label="Page", scale=1, min_width=80)
                with gr.Accordion("All their tags", open=False):
                    form.add("tag_order", gr.Radio, list(_TAG_ORDERS), value="commonest first", show_label=False)
                    form.add("picked", gr.CheckboxGroup, [], label="Tick tags to see their images")
                form.add("paging", gr.HTML)
                form.add("gallery", gr.Gallery, show_label=False, columns=6, object_fit="contain", allow_preview=False)
                form.add("rows", gr.State, [])
                form.add("tiled", gr.State)  # what the gallery holds, so that it is not sent again
            with gr.Column(scale=1):
                self.tools = TagTools(library, form)
                form.add("report", gr.HTML, markup.message(
                    "Type the path of your image folder above and press Load, or try the demo.\n\n"
                    "Then see each caption in Captions, and press Start in Train."
                ))  # fmt: skip
                with gr.Accordion("Reading files", open=False):
                    form.settings("skip_bad_files", *READING)
                with gr.Accordion("Balance and regularisation images", open=False):
                    form.settings("repeats", "balance_folders", "regularisation_data", "regularisation_weight")

    def wire(self) -> list[dict[str, Any]]:
        """Returns the calls that show it anew."""
        form = self._form
        gallery = form.call(self.gallery, [*SETTINGS, *FILTERS, "page", "tiled"], "gallery tiled rows paging")
        lists = form.call(self._lists, [*SETTINGS, *FILTERS, "tag_order"], "picked subfolder")
        tools = self.tools.wire()
        form.on_change(FILTERS, gallery, lists, *tools)
        form.on_change(["page"], gallery)
        form.on_change(["tag_order"], lists)
        # Crops are known after the check.
        return [lists, gallery, *tools, form.call(self._report, SETTINGS, "report"), gallery]

    def _report(self, values: Values) -> dict[str, Any]:
        def render() -> str:
            check = self._library.check(values)
            buckets = check.facts["buckets"]
            count = max(check.facts["images"], 1)
            chart = markup.shares(
                (f"{b['width']} × {b['height']}", b["images"] / count, str(b["images"])) for b in buckets
            )
            problems = [_problems(check.captions.dataset.errors, "error", data)]
            problems += (_problems(alike, "warning", data) for alike in by_kind(check.warnings))
            summary = markup.message(check.summary(most=3)[0])
            return f"{summary}<h3>Buckets at {check.resolution} px</h3>{chart}{''.join(problems)}"

        data = values.get("data")
        return {"report": markup.attempt(render, data)} if data else {}

    def _lists(self, values: Values) -> dict[str, Any]:
        """The tags of the shown images, and the folders."""
        try:
            shelf = self._library.shelf(values)
            folders = shelf.folders
            folder = _EVERY_FOLDER
            if values.get("subfolder") in folders:
                folder = values["subfolder"]
            picked = [tag for tag in values.get("picked", []) if shelf.index.with_exactly(tag).any()]
            counts = shelf.index.counts(self._library.shown_rows({**values, "picked": picked, "subfolder": folder}))
        except (TagloomError, OSError):  # the report says why
            return {"picked": gr.update(choices=[], value=[])}
        ordered = sorted(
            counts, key=lambda tag: _TAG_ORDERS[values.get("tag_order", "commonest first")](tag, counts[tag])
        )
        tags = dict.fromkeys([*ordered[:_TAGS_LISTED], *picked])
        labels = (tag if len(tag) < 60 else tag[:58] + "…" for tag in tags)
        choices = [(f"{label} · {counts[tag]}", tag) for label, tag in zip(labels, tags, strict=True)]
        of = ""
        if len(counts) > _TAGS_LISTED:
            of = f" ({_TAGS_LISTED} of {len(counts)})"
        answer = {"picked": gr.update(choices=choices, label=f"Tick tags to see their images{of}")}
        answer["subfolder"] = gr.update(choices=[_EVERY_FOLDER, *folders])
        # Only where they must change, or they would overwrite a newer click.
        if picked != values.get("picked", []):
            answer["picked"]["value"] = picked
        if folder != values.get("subfolder"):
            answer["subfolder"]["value"] = folder
        return answer

    def gallery(self, values: Values) -> dict[str, Any]:
        try:
            examples = self._library.shelf(values).examples
            rows = self._library.shown_rows(values)
            check = self._library.check(values) if self._library.has_checked else None
            pages = max(1, math.ceil(len(rows) / _PAGE_SIZE))
            page = min(max(_PAGE.parse(values.get("page", 1)), 1), pages)
        except (TagloomError, OSError):  # the report says why
            return {"gallery": [], "tiled": None, "rows": [], "paging": ""}
        shown = rows[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
        words = f"{len(rows)} of {len(examples)} images, page {page} of {pages}."
        hint = ""
        if rows:
            hint = " Click one to see its caption. What is dimmed is cropped off."
        pairs = [(examples[row], check.framing_of(examples[row].path) if check else None) for row in shown]
        tiled = self._library.loads, [(example.path, example.name, framing) for example, framing in pairs]
        tiles = {}
        if values.get("tiled") != tiled:
            tiles = {"gallery": _tiles(pairs), "tiled": tiled}
        return tiles | {"rows": shown, "paging": markup.message(words + hint)}


def _problems(alike: Sequence[Problem], kind: str, data: object) -> str:
    lines = [markup.message(markup.within(data, str(problem)), kind) for problem in alike[:_PROBLEMS_LISTED]]
    return "".join(lines[:3]) + markup.folded(f"And {len(alike) - 3} more like that", "".join(lines[3:]))


def _tiles(pairs: Iterable[tuple[Example, Framing | None]]) -> list[tuple[Image.Image, str]]:
    def tile(pair: tuple[Example, Framing | None]) -> tuple[Image.Image, str]:
        example, framing = pair
        name = posixpath.basename(example.name)
        try:
            return thumbnail(example.path, _SIDE, framing), name
        except TagloomError:
            return Image.new("RGB", (_SIDE, _SIDE), "#b91c1c"), f"Broken: {name}"

    return list(ahead(tile, pairs, THREADS, _PAGE_SIZE))
