"""LoRA steps on the card, with peak memory and the share of the card's speed in a large matrix product."""

import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from counting import blank_checkpoint, meta_pass
from race import FAMILIES, Race
from stopwatch import CUDA
from torch.utils.flop_counter import FlopCounterMode

from tagloom.engine.training.placement.footprint import Workload, meta_batch, meta_predictor


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    if not (CUDA or options.tiny):
        raise SystemExit("This torch finds no CUDA device. Rehearse with --tiny.")
    peak = _matrix_flops()
    for family, (_, resolution) in FAMILIES.items():
        resolution = 64 if options.tiny else resolution
        predictor = meta_predictor(*blank_checkpoint(family, resolution, options.tiny), "bf16")
        batch = meta_batch(predictor, Workload(resolution, resolution))
        with FlopCounterMode(display=False) as counter:
            meta_pass(predictor, batch)
        for batch_size in (1, 4):
            race = Race(scratch, options, family, resolution, 30, batch_size=batch_size)
            ours, rivals = race.ours(), race.rivals() or {"diffusers + peft": race.plain}
            if batch_size == 1:
                rivals["compiled diffusers + peft"] = partial(race.plain, compiled=True)
            share = batch_size * counter.get_total_flops() / ours.pace / peak
            for name, rival in rivals.items():
                theirs = rival()
                more = {"peak_GB": ours.peak_gb, "baseline_peak_GB": theirs.peak_gb, "share_of_peak_speed": share}
                yield f"{race.title}, against {name}", "s/step", ours.pace, theirs.pace, more


def _matrix_flops() -> float:
    side = 8192 if CUDA else 1024
    matrix, seconds = torch.randn(side, side).to(*(("cuda", torch.bfloat16) if CUDA else ("cpu",))), []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(10):
            product = matrix @ matrix
        product[0, 0].item()
        seconds.append((time.perf_counter() - start) / 10)
    return 2 * side**3 / min(seconds)
