"""Starting this checkout again in a process of its own, installed or not."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, Queue
from typing import IO, Any

import psutil

from .errors import TagloomError
from .files import typed_path

Watcher = Callable[[str, int, int], object]  # what is going on, and how many of how many are done


def other_python() -> str | None:
    """Only the machine's owner can choose it: no setting, and so no workflow or visitor, names a program."""
    if (named := os.environ.get("TAGLOOM_PYTHON")) and not typed_path(named).is_file():
        raise TagloomError("no such program", "Set TAGLOOM_PYTHON to a python or python.exe, or unset it.", named)
    return str(typed_path(named)) if named else None


def own_command(*arguments: object) -> list[str]:
    if other := other_python():
        python = [other]
    elif sys.flags.no_user_site:  # as the portable ComfyUI runs
        python = [sys.executable, "-s"]
    else:
        python = [sys.executable]
    return [*python, "-X", "utf8", str(Path(__file__).resolve().parents[1] / "__main__.py"), *map(str, arguments)]


def start_detached(command: list[str], log: IO[bytes], environment: Mapping[str, str]) -> subprocess.Popen[Any]:
    """Neither Ctrl-C nor the closing of this process's terminal reaches the new one."""
    start = partial(subprocess.Popen, command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    if sys.platform != "win32":
        return start(start_new_session=True)
    # A hidden console of its own. With none (DETACHED_PROCESS), a venv's python.exe would open a window for its child.
    flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
    try:
        # A launcher may keep the host in a job object, whose processes all end with it.
        return start(creationflags=flags | subprocess.CREATE_BREAKAWAY_FROM_JOB)
    except PermissionError:  # this job lets no process leave
        return start(creationflags=flags)


def run_apart(*arguments: object) -> str:
    """Returns what it prints."""
    done = subprocess.run(own_command(*arguments), capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise _failure(arguments[0], done.stderr)
    return done.stdout


def lines_from(*arguments: object) -> Generator[dict[str, Any], None, None]:
    """The lines of JSON that it prints, and an empty one while it is silent. Closing this ends the process."""
    lines: Queue[bytes] = Queue()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            own_command(*arguments), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):

        def read() -> None:
            for line in process.stdout or ():
                lines.put(line)
            lines.put(b"")

        (reader := threading.Thread(target=read, daemon=True)).start()
        try:
            while line := _next_line(lines):
                if line.startswith(b"{"):  # libraries print too
                    yield json.loads(line)
            process.wait()
        finally:
            kill_with_children(process)
            reader.join()
        if process.returncode:
            log.seek(0)
            raise _failure(arguments[0], log.read().decode("utf-8", "replace"))


def kill_with_children(process: subprocess.Popen[Any]) -> None:
    """On Windows, a virtual environment's python.exe only starts the real one."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            child.kill()
    process.kill()


def _next_line(lines: Queue[bytes]) -> bytes:
    try:
        return lines.get(timeout=0.2)
    except Empty:
        return b"{}"


def _failure(name: object, log: str) -> TagloomError:
    said = log.strip().rpartition("\n")[2].removeprefix("Error: ")
    return TagloomError(said or f"The process for '{name}' was killed, perhaps for lack of memory.")
