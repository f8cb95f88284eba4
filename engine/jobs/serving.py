"""A job's own side: it does the work, and always says how that ended."""

import json
import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ..cache import use_compiler_cache
from ..errors import TagloomError, missing_package
from .events import EventWriter
from .failures import first_line, is_out_of_memory, is_out_of_ram
from .gpu_lock import holding_gpus
from .kind import JobFolder, JobKind
from .libraries import importing_models
from .stop import Stop


class JobContext:
    def __init__(self, title: str, events: EventWriter, stop: Stop) -> None:
        self.events = events
        self.stop = stop
        self._title = title
        self._held = ExitStack()

    def count(self, phase: str, done: int = 0, total: int = 0) -> None:
        self.events.count(phase, done, total)

    def answer(self, value: Any) -> None:
        self.events.write("answer", value=value)

    def claim_gpus(self, count: int = 1) -> None:
        """Wait until no other job has them, and keep them to this job's end."""
        holders = []

        def waiting(holder: str) -> None:
            holders.append(holder)
            self.count(f"Waiting for the GPU, which {holder} is using")

        self._held.enter_context(holding_gpus(self._title, count, waiting))
        if holders:
            self.count("Starting")

    def carry_out(self, work: Callable[["JobContext"], object], explain: Callable[[Exception], str]) -> bool:
        """Returns whether it went well. If not, the starter has been told why."""
        use_compiler_cache()
        with self._held:
            try:
                work(self)
            except Exception as error:
                self.stop.wait_for_saves()
                traceback.print_exc()
                self.events.write("failed", message=explain(error))
                return False
        return True


def serve(folder: str, starter: str) -> int:
    """The job that `run_job` has put into that folder. Returns the exit code. It ends with the process `starter`."""
    files = JobFolder(Path(folder))
    request = json.loads(files.request.read_bytes())
    kind = JobKind(**request["kind"])
    events = EventWriter(files.events)
    stop = Stop(files.stop_request, int(starter), partial(events.write, "stopped"))

    def work(context: JobContext) -> None:
        with importing_models() if kind.loads_models else nullcontext():
            function = resolve_name(kind.function)
        function(context, *request["arguments"])

    if not JobContext(kind.title, events, stop).carry_out(work, _explain):
        return 1
    events.write("finished")
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, TagloomError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return str(missing_package(error))
    if is_out_of_ram(error):
        return "The computer ran out of RAM. Close other programs, and try again."
    if is_out_of_memory(error):
        return "The card ran out of memory. Close other programs that use it, and try again."
    return f"{type(error).__name__}: {first_line(error)}"
