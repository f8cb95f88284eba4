"""Noticing that a job should end: it was asked to, or the process that started it is gone."""

import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

END_VARIABLE = "TAGLOOM_END_REQUEST"  # names the file with which a launcher asks its workers to end
# Logging out sends SIGHUP. SIGBREAK is Windows' Ctrl-Break.
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class Stop:
    """Until the first step there is nothing to lose, so a stop ends the process at once, even inside a long load."""

    def __init__(self, request: Path | None, starter: int, report_end: Callable[[], None]) -> None:
        self.wanted = False
        self._may_exit = threading.Lock()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the starter gets the same Ctrl-C, and asks for a stop
        for number in _ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)
        requests = [Path(path) for path in (request, os.environ.get(END_VARIABLE)) if path]
        threading.Thread(target=self._watch, args=(requests, starter, report_end), daemon=True).start()

    def wait_for_saves(self) -> None:
        """From here on a stop only sets `wanted`, and the loop saves before it ends."""
        self._may_exit.acquire(blocking=False)

    def _on_signal(self, *_: object) -> None:
        self.wanted = True

    def _watch(self, requests: list[Path], starter: int, report_end: Callable[[], None]) -> None:
        try:
            process = psutil.Process(starter or None)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if self.wanted or any(map(Path.exists, requests)):
                    break
                time.sleep(0.1)
        except psutil.NoSuchProcess:
            pass
        self.wanted = True
        if self._may_exit.acquire(blocking=False):
            try:
                report_end()
            finally:  # its folder may be gone
                os._exit(0)
