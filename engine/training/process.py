"""The worker process: it takes a run, trains it, and always says how that ended."""

import errno
import os
import re
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..cache import using_cache
from ..errors import TagloomError
from ..families.table import family_of
from ..files import remove_patiently, remove_unfinished
from ..jobs.events import EventWriter
from ..jobs.failures import is_out_of_memory, is_out_of_ram
from ..jobs.libraries import importing_models
from ..jobs.serving import JobContext
from ..jobs.stop import Stop
from ..runs.account import Account
from ..runs.changes import describe_changes
from ..runs.run import Run
from ..runs.worker import LOCK_PATIENCE

_NO_SPACE = re.compile("no space left|StorageFull|not enough space", re.I)


def work(folder: str, starter: str = "0") -> int:
    """Returns the exit code. It ends with the process `starter`, if there is one."""
    run = Run(Path(folder))
    leads = os.environ.get("RANK", "0") == "0"
    run.header()
    with ExitStack() as held:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            held.enter_context(using_cache())
        resumed = leads and run.events.exists()
        if leads:
            held.enter_context(run.lock(LOCK_PATIENCE))
            remove_unfinished(run.folder)
            if starter == "0":  # else the starter has cleared it, and may have made it anew
                remove_patiently(run.stop_request)
        events = EventWriter(run.events, only_failures=not leads)
        events.write("started")

        def report_end() -> None:
            state = run.latest_state()
            ending = "finished" if run.has_result() else "stopped"
            events.write(ending, step=state.step if state else 0)

        heeds_request = leads or starter != "0"  # under torchrun, only the leader clears an old one
        stop = Stop(run.stop_request if heeds_request else None, int(starter), report_end)
        context = JobContext("a run", events, stop)
        if not context.carry_out(partial(_train, run, resumed), partial(explain, run=run)):
            return 1
        report_end()
    return 0


def _train(run: Run, resumed: bool, context: JobContext) -> None:
    if not Account.read(run).has_work:
        return
    if resumed:
        for change in describe_changes(run):
            context.events.note(change)
    with importing_models():  # late, so that a broken torch is reported like any other failure
        from .loop import train
        from .machine.hardware import wait_for_cards

        family_of(run.checkpoint()).model_class()
    wait_for_cards(run.settings(), context)
    train(run, context.events, context.stop)


def explain(error: Exception, run: Run) -> str:
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, TagloomError):
        return str(error)
    if is_out_of_ram(error):
        return (
            "The computer ran out of RAM, not the card. Close other programs and resume the run. On Windows, also let "
            "the system manage the size of the paging file, on a drive with room."
        )
    if is_out_of_memory(error):
        return f"Out of memory. {run.job().memory_advice}"
    if getattr(error, "errno", None) == errno.ENOSPC or _NO_SPACE.search(cause):
        return "The disk is full. The last saved state is whole: make room, then resume the run."
    if re.search("Connection (closed|reset) by|NCCL error", cause):
        return f"Another process of this run died. The last saved state is whole: see {run.log}, then resume the run."
    if isinstance(error, ImportError) or "Failed to import" in cause:
        return (
            f"A library that training needs does not load ({cause}). Install a diffusers that fits the torch and "
            f"transformers of {sys.executable}; docs/install.md has the table."
        )
    return f"Training failed: {type(error).__name__}: {cause} See {run.log}. After mending that, resume the run."
