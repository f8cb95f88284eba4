"""Starting this checkout again in a process of its own, installed or not."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil

from ..errors import TagloomError
from ..files import typed_path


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
    return [*python, "-X", "utf8", str(Path(__file__).resolve().parents[2] / "__main__.py"), *map(str, arguments)]


def start_detached(command: list[str], log: IO[bytes]) -> subprocess.Popen[Any]:
    """Neither Ctrl-C nor the closing of this process's terminal reaches the new one."""
    environment = _clean_environment()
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


def _clean_environment() -> dict[str, str]:
    environment = dict(os.environ)
    for name, value in os.environ.items():
        # Hosts choose an allocator for generating, such as cudaMallocAsync. Training wants torch's own.
        if name.endswith("_ALLOC_CONF") and "backend" in value:
            del environment[name]
    # Cloud machines may set these for torchrun. The worker would open a port and wait there for others.
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        environment.pop(name, None)
    return environment


def kill_with_children(process: subprocess.Popen[Any]) -> None:
    """On Windows, a virtual environment's python.exe only starts the real one."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
    process.kill()
