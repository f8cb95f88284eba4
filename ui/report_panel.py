"""What a run has learned, within Runs."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from ..engine.dataset.views import thumbnail
from ..engine.errors import TagloomError
from ..engine.jobs.events import Watcher
from ..engine.report import wording
from ..engine.report.asking import report_on
from ..engine.report.report import Report
from ..engine.runs.run import Run
from ..engine.settings import DatasetSettings, schema
from ..engine.settings.report import ReportSettings
from . import markup
from .library import Library, Values
from .widgets import Form

_MOST_SUSPECTS = 48


class ReportPanel:
    def __init__(self, library: Library, form: Form, picked_run: Callable[[Values], Run]) -> None:
        self._library = library
        self._host = library.host
        self._chore = library.host.measuring
        self._form = form
        self._picked_run = picked_run
        self._measured: Run | None = None
        with gr.Row():
            form.add("measure", gr.Button, "What has it learned?", variant="primary")
            form.add("stop_measuring", gr.Button, "Cancel", interactive=False)
        form.add("measuring", gr.HTML)
        label = "Probably mislabelled. Click one to edit its caption."
        form.add("suspects", gr.Gallery, label=label, columns=6, allow_preview=False, visible=False)
        form.add("suspected", gr.State, [])
        form.add("learned", gr.HTML)
        with gr.Accordion("How much is measured", open=False):
            form.add("passes", gr.Textbox, label="Passes", info=schema(ReportSettings)["passes"].help, max_lines=1)

    def wire(self) -> list[dict[str, Any]]:
        """Returns the calls that show it anew."""
        form = self._form
        outputs = "measuring measure stop_measuring"
        status = form.call(self._status, ["run"], outputs)
        form.on_change(["pulse"], status)
        form["measure"].click(**form.call(self._measure, ["run", "passes"], outputs))
        form["stop_measuring"].click(**form.call(self._stop, ["run"], outputs))
        return [form.call(self._show, ["run"], "learned suspects suspected"), status]

    def pulse(self) -> str:
        return f"{self._chore.words} {self._chore.busy}"

    def opening(self, values: Values) -> dict[str, Any]:
        """What it takes to show the clicked image in the editor."""
        path = values["suspect"]
        try:
            for source in self._picked_run(values).read_sources()["datasets"]:
                reading = vars(DatasetSettings.pick(source))
                paths = [example.path for example in self._library.shelf(reading).examples]
                if path in paths:
                    shown = {"image": paths.index(path) + 1, "editing": gr.update(open=True)}
                    return self._form.showing(reading) | shown | {"panels": gr.update(selected="captions")}
        except (TagloomError, OSError) as error:
            return {"measuring": markup.message(str(error), "error")}
        return {"measuring": markup.message(f"{path} is no longer in the dataset.", "error")}

    def _measure(self, values: Values) -> dict[str, Any]:
        def work(watch: Watcher) -> str:
            with self._host.lending_gpu():
                report_on(run, settings, watch)
            return ""

        try:
            run = self._picked_run(values)
            settings = ReportSettings.pick(values)
            self._chore.start(work)
        except TagloomError as error:
            return {"measuring": markup.message(str(error), "error")}
        self._measured = run
        return self._status(values)

    def _stop(self, values: Values) -> dict[str, Any]:
        self._chore.stop()
        return self._status(values)

    def _status(self, values: Values) -> dict[str, Any]:
        chore = self._chore
        name = self._measured.folder.name if self._measured else ""
        words = ""
        if name == values.get("run"):
            words = markup.message(chore.words, chore.kind)
        if chore.busy:
            words = markup.bar(chore.share) + markup.message(f"{name}: {chore.words}")
        return {
            "measuring": words,
            "measure": gr.update(interactive=not chore.busy),
            "stop_measuring": gr.update(interactive=chore.busy),
        }

    def _show(self, values: Values) -> dict[str, Any]:
        nothing = {"learned": "", "suspects": gr.update(value=[], visible=False), "suspected": []}
        try:
            run = self._picked_run(values)
            if not (report := Report.read(run)):
                return nothing
            if not report.covers(run):
                return nothing | {"learned": markup.message("Its saves have changed since the last report.")}
            view = markup.message("\n".join(wording.summary(report)), "done")
            view += markup.message("How much each tag lowers the loss on its images, at each save:")
            view += markup.table(wording.table(report, 8)) + markup.figures(report.grids(run), 1600)
        except (TagloomError, OSError):  # the run's account says why
            return nothing
        tiles = []
        paths = []
        for suspect in report.suspects[:_MOST_SUSPECTS]:
            try:
                tiles.append((thumbnail(suspect.path, 192), f"{suspect.tag}? {suspect.name}"))
                paths.append(suspect.path)
            except (TagloomError, OSError):  # it was removed since
                continue
        return {"learned": view, "suspects": gr.update(value=tiles, visible=bool(tiles)), "suspected": paths}
