"""Starting this checkout again in the same Python, installed or not."""

import subprocess
import sys
from pathlib import Path

from .errors import TagloomError


def own_command(*arguments: object) -> list[str]:
    isolation = ["-s"] * sys.flags.no_user_site  # as the portable ComfyUI runs
    entry = Path(__file__).resolve().parents[1] / "__main__.py"
    return [sys.executable, *isolation, "-X", "utf8", str(entry), *map(str, arguments)]


def run_apart(*arguments: object) -> None:
    done = subprocess.run(own_command(*arguments), capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2].removeprefix("Error: ")
        raise TagloomError(said or f"The process for '{arguments[0]}' was killed, perhaps for lack of memory.")
