"""Asking for a report. The measuring needs torch, so it runs in a process of its own."""

from contextlib import closing

from ..errors import TagloomError
from ..processes import Watcher, lines_from
from ..runs.run import Run
from ..settings.report import ReportSettings
from .report import Report


def report_on(run: Run, settings: ReportSettings, watch: Watcher) -> Report:
    """The stored one serves while the saves are the same. If `watch` raises, the measuring ends."""
    passes = settings.budget(run.settings().resolution)
    stored = Report.read(run)
    if stored and stored.covers(run) and (not settings.passes or stored.passes == passes):
        return stored
    if run.is_busy():
        raise TagloomError("this run is being trained right now", "Stop it first, or let it finish.", run.folder)
    if not run.saves():
        raise TagloomError("this run holds no saved model", "Train on, or put its files back.", run.folder)
    progress = ("Loading the model", 0, 0)
    with closing(lines_from("measure", run.folder, passes)) as answers:
        for answer in answers:
            progress = answer.get("progress", progress)
            watch(*progress)
    report = Report.read(run)
    assert report
    return report
