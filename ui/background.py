"""Work that goes on in the server while pages come and go. Every page that is open shows the same."""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..engine.errors import TagloomError
from ..engine.jobs.events import Watcher
from ..engine.jobs.gpu_lock import gpu_holder


class Cancelled(Exception):
    pass


class GpuTurn:
    """Which of the tab's jobs has the GPU. A second is refused, since it would hold up the host while it waited."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.holder: str | None = None

    def take(self, title: str) -> None:
        with self._lock:
            self.check()
            self.holder = title

    def check(self) -> None:
        if holder := self.holder or gpu_holder():
            raise TagloomError(f"The GPU is in use by {holder}. Try again when it has ended.")

    def give_back(self) -> None:
        self.holder = None

    @contextmanager
    def taken(self, title: str) -> Iterator[None]:
        self.take(title)
        try:
            yield
        finally:
            self.give_back()


class Background:
    """One piece of work at a time."""

    def __init__(self, title: str, gpu: GpuTurn) -> None:
        self._title = title
        self._gpu = gpu
        self._stopping = threading.Event()
        self.endings = 0

    def stop(self) -> None:
        self._stopping.set()

    @property
    def busy(self) -> bool:
        return self._gpu.holder == self._title

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set() and self.busy

    def _start(self, prepare: Callable[[], object], work: Callable[[], object]) -> None:
        self._gpu.take(self._title)
        self._stopping.clear()
        prepare()
        threading.Thread(target=self._guarded, args=(work,), daemon=True).start()

    def _guarded(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Cancelled:
            self._ended(None)
        except Exception as error:  # in a thread it would otherwise go unseen
            if not isinstance(error, TagloomError):
                traceback.print_exc()
            self._ended(str(error))
        finally:
            self._gpu.give_back()
            self.endings += 1

    def _ended(self, failure: str | None) -> None:
        """Early: by a failure, or else by a stop."""
        raise NotImplementedError


class Chore(Background):
    """Shorter work on the GPU, such as tagging."""

    def __init__(self, title: str, gpu: GpuTurn) -> None:
        super().__init__(title, gpu)
        self.words = ""
        self.kind = "note"  # of the message
        self.share = 0.0

    def start(self, work: Callable[[Watcher], str]) -> None:
        """It raises if the GPU is in use. `work` says what it did."""
        self._start(lambda: self._watch("Starting", 0, 0), lambda: self._show(work(self._watch), "done"))

    def _watch(self, phase: str, done: int, total: int) -> None:
        if self._stopping.is_set():
            raise Cancelled
        self.share = done / max(total, 1)
        self._show(f"{phase}: {done} / {total}" if total else f"{phase}…", "note")

    def _ended(self, failure: str | None) -> None:
        self._show(failure or "Stopped.", "error" if failure else "note")

    def _show(self, words: str, kind: str) -> None:
        self.words = words
        self.kind = kind
