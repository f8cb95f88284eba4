"""The starter's side of a job: starting its process, following it and ending it."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from ..errors import TagloomError
from .events import EventReader, Progress, Watcher
from .kind import JobFolder, JobKind
from .processes import kill_with_children, own_command, start_detached

_KILLED = (-9, 128 + 9)  # SIGKILL, as Python and as the launcher of several processes report it
_POLL_SECONDS = 0.1


def run_job(kind: JobKind, *arguments: Any, watch: Watcher | None = None) -> list[Any]:
    """Returns its answers. Arguments and answers are JSON. If `watch` raises, the job ends."""
    return list(job_answers(kind, *arguments, watch=watch))


def job_answers(kind: JobKind, *arguments: Any, watch: Watcher | None = None) -> Generator[Any, None, None]:
    """Likewise, as they come. Closing this ends the job."""
    with tempfile.TemporaryDirectory(prefix="tagloom-", ignore_cleanup_errors=True) as folder:
        files = JobFolder(Path(folder))
        files.request.write_text(json.dumps({"kind": kind._asdict(), "arguments": arguments}), encoding="utf-8")
        process = JobProcess(files, own_command("job", folder, os.getpid()))
        try:
            for progress in process.follow():
                if watch:
                    watch(progress.phase, progress.done, progress.total)
                while progress.answers:
                    yield progress.answers.popleft()
        finally:
            process.kill()
            process.wait()
    if progress.status == "stopped":
        raise TagloomError(f"The process for {kind.title} was ended from outside", "Start it again.")


class JobProcess:
    def __init__(self, files: JobFolder, command: list[str]) -> None:
        self._files = files
        self._reader = EventReader(files.events)
        self._reading = threading.Lock()
        self._reader.read().restart()
        with files.log.open("ab") as log:
            self._log_start = log.tell()
            self._process = start_detached(command, log)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """Ask it to end. Training saves first."""
        if self.alive:
            self._files.stop_request.touch()

    def kill(self) -> None:
        kill_with_children(self._process)

    def wait(self) -> int:
        return self._process.wait()

    def poll(self) -> Progress:
        with self._reading:
            alive = self.alive  # before reading, so that a last event is not missed
            progress = self._reader.read()
            if not alive and not progress.ended:
                progress.status = "failed"
                progress.message = self._cause_of_death()
            return progress

    def follow(self) -> Iterator[Progress]:
        """Progress several times a second until the job ends. After the last, a failure raises its cause."""
        while not (progress := self.poll()).ended:
            yield progress
            time.sleep(_POLL_SECONDS)
        # When one of several processes dies, the launcher asks the others to stop.
        if self.wait() and progress.status == "stopped" and not self._files.stop_request.exists():
            progress.status = "failed"
            progress.message = self._cause_of_death()
        yield progress
        if progress.status == "failed":
            raise TagloomError(progress.message)

    def _cause_of_death(self) -> str:
        code = self._process.returncode
        log = self._files.log.read_bytes()[self._log_start :].decode("utf-8", "replace")
        worded = [line for line in log.splitlines() if any(map(str.isalpha, line))]
        if code in _KILLED or not worded:
            return f"The worker died (exit code {code}). It was killed, perhaps for lack of memory."
        return f"The worker died (exit code {code}). Its last words: {worded[-1].strip()}"
