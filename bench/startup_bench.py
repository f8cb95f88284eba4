"""Seconds from the command to the first step, with warm caches."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from race import Race
from stopwatch import CUDA


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    race = Race(scratch, options, "sd15", 64 if options.tiny else 512 if CUDA else 256, 30 if CUDA else 2)
    contestants = {"ours": race.ours, "diffusers + peft": race.plain} | race.rivals()
    # The first run of each fills its caches. The first step itself is not start-up, so a later one's time comes off.
    results = {name: [run() for _ in range(3)][1:] for name, run in contestants.items()}
    seconds = {name: min(result.first_step - result.pace for result in runs) for name, runs in results.items()}
    for name in list(contestants)[1:]:
        yield f"Start-up of {race.title}, against {name}", "s", seconds["ours"], seconds[name]
