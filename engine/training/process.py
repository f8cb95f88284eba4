"""The worker process: it takes a run, trains it, and always says how that ended."""

import errno
import re
import sys
import traceback
from pathlib import Path

from ..cache import using_cache
from ..errors import TagloomError
from ..files import remove_unfinished
from ..runs.changes import describe_changes
from ..runs.events import EventWriter
from ..runs.run import Run
from ..runs.worker import LOCK_PATIENCE
from .stop import Stop


def work(folder: str, starter: str) -> int:
    """Returns the exit code."""
    run = Run(Path(folder))
    with run.lock(LOCK_PATIENCE), using_cache():
        remove_unfinished(run.folder)
        resumed = run.events.exists()
        events = EventWriter(run.events)
        events.write("started")

        def report_end() -> None:
            state = run.latest_state()
            events.write("finished" if run.result.exists() else "stopped", step=state.step if state else 0)

        stop = Stop(run, int(starter), report_end)
        try:
            if not run.result.exists():
                for change in describe_changes(run) if resumed else ():
                    events.note(change)
                from .loop import train  # late, so that a broken torch is reported like any other failure

                train(run, events, stop)
        except Exception as error:
            stop.wait_for_saves()
            traceback.print_exc()
            events.write("failed", message=explain(error, run))
            return 1
        report_end()
    return 0


def explain(error: Exception, run: Run) -> str:
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, TagloomError):
        return str(error)
    if isinstance(error, MemoryError) or "out of memory" in cause.lower():
        return f"Out of memory. {run.job().memory_advice}"
    if getattr(error, "errno", None) == errno.ENOSPC or re.search(
        "no space left|StorageFull|not enough space", cause, re.I
    ):
        return "The disk is full. The last saved state is whole: make room, then resume the run."
    if isinstance(error, ImportError) or "Failed to import" in cause:
        return (
            f"A library that training needs does not load ({cause}). Install a diffusers that fits the torch and "
            f"transformers of {sys.executable}; docs/install.md has the table."
        )
    return f"Training failed: {type(error).__name__}: {cause} See {run.log}. After mending that, resume the run."
