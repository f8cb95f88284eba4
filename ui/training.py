"""The tab's one training job. It lives in the server, so every page that is open shows the same one."""

import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from ..engine.dataset.survey import Counter
from ..engine.errors import TagloomError
from ..engine.runs.account import Account
from ..engine.runs.events import Progress
from ..engine.runs.run import Run
from ..engine.runs.worker import Worker

Source = Callable[[Counter], tuple[Run, str]]  # makes or finds a run, with a report on it


class _Cancelled(Exception):
    pass


class Training:
    def __init__(
        self, lending_gpu: Callable[[], AbstractContextManager[None]], send: Callable[[Run, Path], str]
    ) -> None:
        self._lending_gpu = lending_gpu
        self._send = send
        self.progress: Progress | None = None
        self.outcome = self.report = ""
        self.run: Run | None = None
        self._busy = threading.Lock()
        self._stopping = threading.Event()

    def start(self, source: Source) -> bool:
        """False if a job is running already."""
        if not self._busy.acquire(blocking=False):
            return False
        self._stopping.clear()
        self.progress = Progress()
        self.outcome = self.report = ""
        self.run = None
        threading.Thread(target=self._work, args=(source,), daemon=True).start()
        return True

    def stop(self) -> None:
        self._stopping.set()

    @property
    def busy(self) -> bool:
        return self._busy.locked()

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set() and self.busy

    def _work(self, source: Source) -> None:
        try:
            self.run, self.report = source(self._count)
            self._train(self.run)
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

    def _train(self, run: Run) -> None:
        self.progress = Progress(phase="Waiting for the GPU")
        with self._lending_gpu(), Worker(run) as worker:
            for self.progress in worker.follow():
                if self._stopping.is_set():
                    worker.stop()
        if result := Account.read(run).result:
            self.outcome = self._send(run, result)
        else:
            self.outcome = f"Press Resume to go on. The run is kept in {run.folder}"
