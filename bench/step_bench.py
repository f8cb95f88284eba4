"""Seconds per step of a real-size SD 1.5, on whatever device there is."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from race import Race
from stopwatch import CUDA


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    resolution = 64 if options.tiny else 512 if CUDA else 256
    for mode in options.modes.split(","):
        race = Race(scratch, options, "sd15", resolution, 60 if CUDA else 9, mode)
        ours = race.ours()
        for name, rival in ({"diffusers + peft": race.plain} | race.rivals()).items():
            theirs = rival()
            memory = {"peak_GB": ours.peak_gb, "baseline_peak_GB": theirs.peak_gb}
            yield f"{race.title}, against {name}", "s/step", ours.pace, theirs.pace, memory
