"""The tab's layout, and what one panel does to another."""

from pathlib import Path
from typing import Any

import gradio as gr

from ..engine.settings import SETTINGS, DatasetSettings, schema
from . import markup
from .captions_panel import CaptionsPanel
from .dataset_panel import READING, DatasetPanel
from .demo import wire_demo
from .host import Host
from .library import Library, Values
from .path_picker import PathPicker
from .runs_panel import RunsPanel
from .train_panel import TrainPanel
from .widgets import Form, in_turn

_STYLES = (Path(__file__).parents[1] / "web" / "chips.css", Path(__file__).with_name("tab.css"))


def build_tab(host: Host) -> gr.Blocks:
    form = Form()
    library = Library(host)
    with gr.Blocks(title="Tagloom", analytics_enabled=False) as blocks:
        with gr.Row(elem_id="tagloom-top"):
            info = "Captions come from .txt or .yaml files named like the images, or from the images' names."
            form.add("data", gr.Textbox, label="Image folder or dataset file", info=info, max_lines=1, scale=5)
            form.add("load", gr.Button, "Load", variant="primary", scale=1)
            form.add("demo", gr.Button, "Try the demo", scale=1)
        if not host.lists_models:
            PathPicker(form, "data", (".toml", ".json", ".jsonl", ".csv"))
        # Inline, because a webui ignores a tab's `css` and Gradio 6 has dropped it.
        gr.HTML(
            f"<style>{''.join(path.read_text(encoding='utf-8') for path in _STYLES)}</style>", elem_id="tagloom-style"
        )
        with form.add("panels", gr.Tabs):
            with gr.Tab("Dataset", id="dataset") as dataset_tab:
                dataset = DatasetPanel(library, form)
            with gr.Tab("Captions", id="captions") as captions_tab:
                captions = CaptionsPanel(library, form)
            with gr.Tab("Train", id="train") as train_tab:
                train = TrainPanel(library, form)
            with gr.Tab("Runs", id="runs") as runs_tab:
                runs = RunsPanel(library, form)
        # A callable value with `every` is the one way of polling that Gradio 3 to 6 share.
        form.add(
            "pulse",
            gr.Textbox,
            lambda: f"{train.pulse()} {dataset.tools.pulse()} {runs.report.pulse()}",
            every=1,
            elem_classes="tagloom-unseen",
        )
        # It changes when a run or a report has begun or ended.
        form.add("turn", gr.Textbox, elem_classes="tagloom-unseen")
        form.on_change(["pulse"], form.call(lambda values: _turn(host, values), ["turn"], "turn"))
        form.add("in_demo", gr.Textbox, "", elem_classes="tagloom-unseen")
        form.add("suspect", gr.State, "")
        form.add("revision", gr.Textbox, "0", elem_classes="tagloom-unseen")  # it changes when captions were written

        of_dataset = dataset.wire()
        of_captions = captions.wire()
        forget = form.call(lambda values: _forget(library, values), ["data"], "report")
        length, status = train.wire(forget, *of_captions, *of_dataset)
        everything = (of_captions.preview, of_captions.editor, *of_dataset, length, of_captions.exposure)
        for trigger in (form["load"].click, form["data"].submit):
            in_turn(trigger(**forget), *everything)
        form.on_change(["revision", *READING, "repeats", "balance_folders", "skip_bad_files"], *everything)
        wire_demo(library, form, *everything)
        for tab, (first, *others) in (
            (dataset_tab, of_dataset),
            (captions_tab, of_captions),
            (train_tab, (length, status)),
            (runs_tab, runs.wire()),
        ):
            in_turn(tab.select(**first), *others)
        form["gallery"].select(
            _open, form["rows"], [form["image"], form["panels"]], show_progress="hidden", api_name=False
        )
        opened = " ".join([*schema(DatasetSettings), "image editing panels measuring"])
        in_turn(
            form["suspects"].select(
                _suspect, form["suspected"], form["suspect"], show_progress="hidden", api_name=False
            ),
            form.call(runs.report.opening, ["run", "suspect"], opened),
            *everything,
        )
        form.remember(blocks, [*SETTINGS, "name", "in_demo"], *everything)
    return blocks


def _turn(host: Host, values: Values) -> dict[str, Any]:
    turn = f"{id(host.training.run)} {host.training.endings} {host.measuring.endings}"
    return {"turn": turn} if turn != values.get("turn") else {}


def _forget(library: Library, values: Values) -> dict[str, Any]:
    library.forget(pictures=True)
    if not library.host.tagging.busy:  # its last words were of another load
        library.host.tagging.words = ""
    return {"report": markup.message("Checking the images…" if values.get("data") else "Type a path first.")}


def _suspect(paths: list[str], event: gr.SelectData) -> str:
    return paths[event.index]


def _open(rows: list[int], event: gr.SelectData) -> tuple[Any, Any]:
    if event.index < len(rows):
        image = rows[event.index] + 1
    else:
        image = gr.update()
    return image, gr.update(selected="captions")
