"""Starting, following and stopping the process that trains a run."""

import os
import subprocess
import threading
import time
from collections.abc import Iterator

from ..errors import TagloomError
from ..processes import own_command
from .events import EventReader, Progress
from .run import Run

LOCK_PATIENCE = 10  # seconds: a worker whose starter has just died may still be saving


class Worker:
    """As a context manager it never outlives its block: leaving early stops it, with its state saved."""

    def __init__(self, run: Run) -> None:
        self.run = run
        run.header()
        with run.lock(LOCK_PATIENCE):
            run.stop_request.unlink(missing_ok=True)
        self._reader, self._reading = EventReader(run.events), threading.Lock()
        self._reader.read().restart()
        # Hosts choose an allocator for generating, such as cudaMallocAsync. Training wants torch's own.
        environment = {k: v for k, v in os.environ.items() if not (k.endswith("_ALLOC_CONF") and "backend" in v)}
        with run.log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                own_command("worker", run.folder, os.getpid()),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # Ctrl-C is ours to pass on
            )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
            self._process.wait()
        finally:
            self.kill()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        """Ask it to save and end."""
        if self.alive:
            self.run.stop_request.touch()

    def kill(self) -> None:
        self._process.kill()

    def poll(self) -> Progress:
        with self._reading:
            alive = self.alive  # before reading, so that a last event is not missed
            progress = self._reader.read()
            if not alive and not progress.ended:
                progress.status, progress.message = "failed", self._cause_of_death()
            return progress

    def follow(self) -> Iterator[Progress]:
        """Progress several times a second until the run finishes or stops. A failure raises its cause."""
        while not (progress := self.poll()).ended:
            yield progress
            time.sleep(0.1)
        self._process.wait()
        if progress.status == "failed":
            raise TagloomError(progress.message)
        yield progress

    def _cause_of_death(self) -> str:
        code = self._process.returncode
        said = self.run.log.read_bytes()[self._log_start :].decode("utf-8", "replace").strip().splitlines()[-1:]
        cause = "It was killed, perhaps for lack of memory." if code == -9 or not said else f"Its last words: {said[0]}"
        return f"The worker died (exit code {code}). {cause} See {self.run.log}. The run can be resumed."
