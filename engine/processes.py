"""Starting this checkout again in the same Python, installed or not."""

import sys
from pathlib import Path


def own_command(*arguments: object) -> list[str]:
    isolation = ["-s"] * sys.flags.no_user_site  # as the portable ComfyUI runs
    entry = Path(__file__).resolve().parents[1] / "__main__.py"
    return [sys.executable, *isolation, "-X", "utf8", str(entry), *map(str, arguments)]
