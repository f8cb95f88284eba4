"""Steps on the card with mixed buckets and shuffled captions, against each rival's best settings for that memory.

All contestants of the chosen cases are on the card at once, so choose no more than it and the RAM can hold.
"""

import sys
import time
import uuid
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from race import FAMILIES, Race
from stopwatch import CUDA, Failed, Result
from turns import Turns

from tagloom.engine.training.placement.planner import OTHERS

Tries = list[Callable[[], Result]]  # a contestant's settings, from the fastest to the leanest
_OURS = "Tagloom"


class Case(NamedTuple):
    family: str
    card: int = 24  # the GB that it is held to
    batch_size: int = 1
    mode: str = "lora"


CASES = {
    "sd15": Case("sd15"),
    "sdxl": Case("sdxl"),
    "sdxl-batch4": Case("sdxl", batch_size=4),
    **{f"{family}-{card}gb": Case(family, card) for family in ("sdxl", "anima", "flux") for card in (8, 12)},
    "sd15-full": Case("sd15", mode="full"),
    "sdxl-full": Case("sdxl", mode="full"),
}


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    if not (CUDA or options.tiny):
        raise SystemExit("This torch finds no CUDA device. Rehearse with --tiny.")
    races = {name: _race(scratch, options, name) for name in (options.cases or "sdxl").split(",")}
    contestants = {}
    for name, race in races.items():
        race.prepare()
        contestants |= {(name, who): tries for who, tries in _contestants(name, race).items()}
    turns = Turns(scratch / uuid.uuid4().hex, len(contestants), time.monotonic() + options.patience)
    for name, race in races.items():
        race.share(turns, CASES[name].card * 2**30 - OTHERS)
    with ThreadPoolExecutor(len(contestants)) as pool:
        found = pool.map(partial(_first_that_fits, turns), contestants, contestants.values())
        results = {key: result for key, result in zip(contestants, found, strict=True) if result}
    for name, race in races.items():
        own = {who: result for (case, who), result in results.items() if case == name}
        yield from _rows(f"{race.title}, held to {CASES[name].card} GB", own)
    if "sdxl" in races:  # its caches are warm now
        race = _race(scratch, options, "sdxl")
        yield f"From the command to the first step of {race.title}, against the goal", "s", race.ours().first_step, 30


def _race(scratch: Path, options: Namespace, name: str) -> Race:
    case = CASES[name]
    resolution = 128 if options.tiny else FAMILIES[case.family][1]
    return Race(scratch, options, case.family, resolution, 30, case.mode, case.batch_size, mixed=True)


def _contestants(name: str, race: Race) -> dict[str, Tries]:
    ours: dict[str, Tries] = {_OURS: [partial(race.our_worker, name)]}
    if race.family == "anima":  # it fits without them, and OneTrainer has them
        ours[f"{_OURS} with 8-bit products"] = [partial(race.our_worker, f"{name}-int8", int8_products=True)]
    return ours | race.rivals_by_memory(CASES[name].card)


def _first_that_fits(turns: Turns, name: tuple[str, str], tries: Tries) -> Result | None:
    try:
        for number, run in enumerate(tries, 1):
            try:
                result = run()
            except Failed as failure:
                print(f"{name}, try {number}: {failure}", file=sys.stderr)
                if turns.has_warmed_up:
                    break
            else:
                print(f"{name}, try {number}: {result.pace:.4f} s/step, {result.peak_gb:.1f} GB", file=sys.stderr)
                return result
        return None
    finally:
        turns.leave_warm_up()


def _rows(title: str, results: dict[str, Result]) -> Iterator[tuple[object, ...]]:
    ours = [who for who in results if who.startswith(_OURS)]
    for own in ours:
        for rival in (who for who in results if who not in ours):
            more = {"peak_GB": results[own].peak_gb, "baseline_peak_GB": results[rival].peak_gb}
            yield f"{title}, {own} against {rival}", "s/step", results[own].pace, results[rival].pace, more
