"""Steps on the card with mixed buckets and shuffled captions, against each rival's best settings for that memory."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from race import FAMILIES, Race
from stopwatch import CUDA, Failed, Result

_GIB = 2**30
_CASE_SECONDS = 480


class Case(NamedTuple):
    family: str
    card: int | None = None  # the GB that it is held to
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
    for name in options.cases.split(",") if options.cases else CASES:
        case = CASES[name]
        deadline = time.monotonic() + _CASE_SECONDS
        resolution = 128 if options.tiny else FAMILIES[case.family][1]
        race = Race(scratch, options, case.family, resolution, 45, case.mode, case.batch_size, mixed=True)
        race.prepare()
        with _held_to(case.card):
            yield from _rows(race, case, deadline)


def _rows(race: Race, case: Case, deadline: float) -> Iterator[tuple[object, ...]]:
    title = f"{race.title}, held to {case.card} GB" if case.card else race.title
    exact = {"Tagloom": [partial(race.ours, int8_products=False)]}
    ours = exact | ({"Tagloom with 8-bit products": [partial(race.ours, int8_products=True)]} if case.card else {})
    rivals = race.rivals_by_memory(case.card)
    contestants = ours | rivals
    results = {}
    for left, (name, settings) in zip(range(len(contestants), 0, -1), contestants.items(), strict=True):
        share = (deadline - time.monotonic()) / left
        if result := _first_that_fits(name, settings, time.monotonic() + share):
            results[name] = result
    for own in ours.keys() & results.keys():
        more = {"peak_GB": results[own].peak_gb, "seconds_to_first_step": results[own].first_step}
        others = [name for name in rivals if name in results] or ["Tagloom"]
        for rival in (name for name in others if name in results and name != own):
            more["baseline_peak_GB"] = results[rival].peak_gb
            yield f"{title}, {own} against {rival}", "s/step", results[own].pace, results[rival].pace, dict(more)


def _first_that_fits(name: str, settings: list[Callable[..., Result]], deadline: float) -> Result | None:
    for run in settings:
        try:
            return run(deadline=deadline)
        except Failed as failure:
            print(f"{name}: {failure}", file=sys.stderr)
    return None


@contextmanager
def _held_to(card: int | None) -> Iterator[None]:
    """Ballast fills the rest of the card, and so holds every contestant alike. A desktop would take half a GB."""
    excess = torch.cuda.mem_get_info()[0] - int((card - 0.5) * _GIB) if CUDA and card else 0
    ballast = torch.empty(max(excess, 0), dtype=torch.uint8, device="cuda" if CUDA else "cpu")
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()
