"""Asking for a report. The measuring needs torch, so it runs as a job."""

from ..errors import TagloomError
from ..jobs.events import Watcher
from ..jobs.kind import JobKind
from ..jobs.running import run_job
from ..runs.run import Run
from ..settings.report import ReportSettings
from .report import Report

_MEASURING = JobKind("a report", "tagloom.engine.report.measuring:measure", loads_models=True)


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
    run_job(_MEASURING, str(run.folder), passes, watch=watch)
    report = Report.read(run)
    assert report
    return report
