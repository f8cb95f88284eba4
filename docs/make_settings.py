"""Writes settings.md from the settings' definitions. A test keeps the two alike."""

import math
from pathlib import Path

from tagloom.engine.settings import SECTIONS, Setting, schema

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

These are the names of the flags (`--batch_size` or `--batch-size`), of the keys in a `--config` file and of Python's
arguments. Most of the nodes' widgets have them too, but there `data` is `folder` and `model` is `checkpoint`. The tab
shows labels, such as **Batch size**. `python docs/make_settings.py` writes this page.
"""


def row(setting: Setting) -> str:
    values = ", ".join(setting.choices) or {bool: "true, false", str: "text"}.get(setting.kind)
    values = values or (f"{setting.low} to {setting.high}" if setting.high < math.inf else f"from {setting.low}")
    default = "" if setting.default is None else str(setting.default).lower()
    meaning = setting.help.replace("|", r"\|").replace("*", r"\*").replace("^_^", "`^_^`")
    return f"| `{setting.name}` | {default} | {values} | {meaning} |\n"


def page() -> str:
    sections = {title: schema(*groups) for title, groups in SECTIONS.items()}
    head = "| Setting | Default | Values | Meaning |\n|---|---|---|---|\n"
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n{head}{''.join(map(row, settings.values()))}" for title, settings in sections.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
