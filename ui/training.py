"""The tab's one training job. It lives in the server, so every page that is open shows the same one."""

import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.dataset.survey import Counter
from ..engine.errors import TagloomError
from ..engine.runs.delivery import deliver
from ..engine.runs.events import Progress
from ..engine.runs.run import Run
from ..engine.runs.worker import Worker

if TYPE_CHECKING:
    from .host import Host

Source = Callable[[Counter], tuple[Run, str]]  # makes or finds a run, with a report on it


class _Cancelled(Exception):
    pass


class Training:
    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.outcome = self.report = ""
        self.run: Run | None = None
        self._busy, self._stopping = threading.Lock(), threading.Event()

    def start(self, host: "Host", source: Source) -> bool:
        """False if a job is running already."""
        if not self._busy.acquire(blocking=False):
            return False
        self._stopping.clear()
        self.progress, self.outcome, self.report, self.run = Progress(), "", "", None
        threading.Thread(target=self._work, args=(host, source), daemon=True).start()
        return True

    def stop(self) -> None:
        self._stopping.set()

    @property
    def busy(self) -> bool:
        return self._busy.locked()

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set() and self.busy

    def _work(self, host: "Host", source: Source) -> None:
        try:
            self.run, self.report = source(self._count)
            self._train(host, self.run)
        except _Cancelled:
            self.progress = Progress("stopped")
        except Exception as error:  # in a thread it would otherwise go unseen
            if not isinstance(error, TagloomError):
                traceback.print_exc()
            self.progress = Progress("failed", message=str(error))
        finally:
            self._busy.release()

    def _count(self, done: int, total: int) -> None:
        self.progress = Progress(phase="Checking images", done=done, total=total)
        if self._stopping.is_set():
            raise _Cancelled

    def _train(self, host: "Host", run: Run) -> None:
        self.progress = Progress(phase="Waiting for the GPU")
        with host.lending_gpu(), Worker(run) as worker:
            for self.progress in worker.follow():
                if self._stopping.is_set():
                    worker.stop()
        if run.is_finished():
            self.outcome = send(host, run, run.result)
        else:
            self.outcome = f"Press Resume to go on. The run is kept in {run.folder}"


def send(host: "Host", run: Run, path: Path) -> str:
    """Put one of the run's models into the host's list, where there is one and it can use the model."""
    settings = run.settings()
    if settings.model == str(host.demo_model) or not (folder := host.models_folder(settings.mode)):
        return f"Saved as {path}"
    return f"Saved as {deliver(path, folder, path.stem)}. Refresh the list to use it."
