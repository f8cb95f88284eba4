"""The tab's one training job."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

from ..engine.dataset.survey import Counter
from ..engine.errors import TagloomError
from ..engine.jobs.events import Progress
from ..engine.runs.account import Account, runs_in
from ..engine.runs.run import Run
from ..engine.runs.worker import Worker
from .background import Background, Cancelled, GpuTurn

Source = Callable[[Counter], tuple[Run, str]]  # makes or finds a run, with a report on it


class Training(Background):
    def __init__(
        self, gpu: GpuTurn, lending_gpu: Callable[[], AbstractContextManager[None]], send: Callable[[Run, Path], str]
    ) -> None:
        super().__init__("a run", gpu)
        self._lending_gpu = lending_gpu
        self._send = send
        self.progress: Progress | None = None
        self.outcome = self.report = ""
        self.run: Run | None = None

    def start(self, source: Source) -> None:
        """It raises if the GPU is in use."""
        self._start(self._clear, partial(self._work, source))

    def recall(self, runs: Path) -> None:
        """After a restart, Resume is for the latest run, if that was left unfinished."""
        with suppress(TagloomError, OSError, StopIteration):
            account = Account.read(next(iter(runs_in(runs).values())))
            if account.status in ("stopped", "failed"):
                self.run = account.run
                self.progress = account.progress

    def _clear(self) -> None:
        self.progress = Progress()
        self.outcome = self.report = ""
        self.run = None

    def _work(self, source: Source) -> None:
        self.run, self.report = source(self._count)
        self._train(self.run)

    def _ended(self, failure: str | None) -> None:
        if failure:
            self.progress = Progress("failed", message=failure)
        else:
            self.progress = Progress("stopped")

    def _count(self, done: int, total: int) -> None:
        self.progress = Progress(phase="Checking images", done=done, total=total)
        if self._stopping.is_set():
            raise Cancelled

    def _train(self, run: Run) -> None:
        self.progress = Progress(phase="Waiting for the GPU")
        with self._lending_gpu(), Worker(run) as worker:
            for self.progress in worker.follow():
                if self._stopping.is_set():
                    worker.stop()
        if result := Account.read(run).result:
            self.outcome = self._send(run, result)
