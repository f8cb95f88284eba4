"""Runs of earlier formats, brought up to today's as they are read. Their folders stay as they are.

Format 1 has no sources.json, and does not split its states. Formats 1 and 2 have no checksums in them.
A new setting, or a new field of `Checkpoint` or `Example`, needs nothing here if its default changes nothing.
"""

from pathlib import Path
from typing import Any

FORMAT = 3
Stored = dict[str, Any]
_STATE_FILES = ("weights", "average", "optimizer")
_EIGHT_BIT_NOTE = b"The frozen weights are held in 8 bits."  # as format 2 worded it


def upgraded_header(header: Stored) -> Stored:
    """run.json. Its `format` still says what wrote it."""
    recipe = {"revision": 1, "spares_triggers": False} | header["recipe"]
    return {"examples": None} | header | {"recipe": recipe}


def unset_by_default(header: Stored) -> list[str]:
    """The settings that are unset by default now, where this run holds their former default."""
    return ["compile"] if header["format"] == 2 else []


def upgraded_sources(sources: Stored) -> Stored:
    """sources.json."""
    return {"datasets": [], "files": {}, "skipped": []} | sources


def upgraded_details(details: Stored, events: Path) -> Stored:
    """A state's state.json."""
    defaults: Stored = {"pieces": dict.fromkeys(_STATE_FILES, 1), "checksums": None, "optimizer": {}, "int8_layers": []}
    if "eight_bit" not in details:  # before states said so, the run's log was the only record of it
        defaults["eight_bit"] = events.exists() and _EIGHT_BIT_NOTE in events.read_bytes()
    return defaults | details
