"""Work that goes on in the server while pages come and go. Every page that is open shows the same."""

import threading
import traceback
from collections.abc import Callable

from ..engine.errors import TagloomError
from ..engine.processes import Watcher


class Cancelled(Exception):
    pass


class Background:
    """One piece of work at a time."""

    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._stopping = threading.Event()
        self.endings = 0

    def stop(self) -> None:
        self._stopping.set()

    @property
    def busy(self) -> bool:
        return self._busy.locked()

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set() and self.busy

    def _start(self, prepare: Callable[[], object], work: Callable[[], object]) -> bool:
        if not self._busy.acquire(blocking=False):
            return False
        self._stopping.clear()
        prepare()
        threading.Thread(target=self._guarded, args=(work,), daemon=True).start()
        return True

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
            self._busy.release()
            self.endings += 1

    def _ended(self, failure: str | None) -> None:
        """Early: by a failure, or else by a stop."""
        raise NotImplementedError


class Chore(Background):
    """Shorter work on the GPU, such as tagging."""

    def __init__(self) -> None:
        super().__init__()
        self.words = ""
        self.kind = "note"  # of the message
        self.share = 0.0

    def start(self, work: Callable[[Watcher], str]) -> bool:
        """False if one is under way. `work` says what it did."""
        return self._start(lambda: self._watch("Starting", 0, 0), lambda: self._show(work(self._watch), "done"))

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
