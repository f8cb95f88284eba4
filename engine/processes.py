"""Starting this checkout again in a process of its own, installed or not."""

import os
import subprocess
import sys
from pathlib import Path

from .errors import TagloomError
from .files import typed_path

_TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)


def other_python() -> str | None:
    """Only the machine's owner can choose it: no setting, and so no workflow or visitor, names a program."""
    if (named := os.environ.get("TAGLOOM_PYTHON")) and not typed_path(named).is_file():
        raise TagloomError("no such program", "Set TAGLOOM_PYTHON to a python or python.exe, or unset it.", named)
    return str(typed_path(named)) if named else None


def own_command(*arguments: object, processes: int = 1) -> list[str]:
    python = (
        [other] if (other := other_python()) else [sys.executable, *["-s"] * sys.flags.no_user_site]
    )  # as the portable ComfyUI runs
    command = [*python, "-X", "utf8", str(Path(__file__).resolve().parents[1] / "__main__.py"), *map(str, arguments)]
    return [*python, *_TORCHRUN, f"--nproc-per-node={processes}", "--no-python", *command] if processes > 1 else command


def run_apart(*arguments: object) -> None:
    done = subprocess.run(own_command(*arguments), capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2].removeprefix("Error: ")
        raise TagloomError(said or f"The process for '{arguments[0]}' was killed, perhaps for lack of memory.")
