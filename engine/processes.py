"""Starting this checkout again in a process of its own, installed or not."""

import os
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

from .errors import TagloomError
from .files import typed_path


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
        said = done.stderr.strip().rpartition("\n")[2].removeprefix("Error: ")
        raise TagloomError(said or f"The process for '{arguments[0]}' was killed, perhaps for lack of memory.")
    return done.stdout
