"""Timing a trainer from outside, by its progress bar."""

import math
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

CUDA = torch.cuda.is_available()


class Result(NamedTuple):
    times: dict[int, float]  # seconds from the start to the end of some steps
    peak_gb: float  # on the card, or else in RAM

    @property
    def pace(self) -> float:
        """Seconds per step, over the last two thirds."""
        last = max(self.times)
        first = min(step for step in self.times if step >= last / 3)
        if first == last:
            first = min(self.times)
        return (self.times[last] - self.times[first]) / (last - first)

    @property
    def first_step(self) -> float:
        """On a GPU, Tagloom reports every tenth step."""
        return self.times[min(self.times)] - (min(self.times) - 1) * self.pace


class Failed(Exception):
    pass


def watch(
    command: list[str],
    enough: float = math.inf,
    folder: Path | None = None,
    deadline: float = math.inf,
    step_times: Callable[[], dict[int, float]] | None = None,
) -> Result:
    """Notes when each step's loss is printed, unless `step_times` tells.

    It is ended after `enough` steps, which saves waiting for its files, or at the `deadline` of time.monotonic.
    """
    idle = _used(None)
    peak = 0
    times: dict[int, float] = {}
    said = bytearray()
    environment = os.environ | {"TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}  # else a bar skips quick steps
    start = time.time()
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def listen() -> None:
        while more := os.read(process.stdout.fileno(), 1 << 16):
            said.extend(more)
            for step in re.findall(rb"steps?:.*? ([1-9]\d*)/\d+ \[", more):
                times.setdefault(int(step), time.time())

    listener = threading.Thread(target=listen)
    listener.start()
    known = step_times or times.copy
    while process.poll() is None and max(known(), default=0) < enough and time.monotonic() < deadline:
        with suppress(psutil.Error):
            peak = max(peak, _used(process) - idle)
        time.sleep(0.1)
    with suppress(psutil.NoSuchProcess):
        for member in (*process.children(recursive=True), process):
            member.kill()
    failed = process.wait() > 0 and max(known(), default=0) < enough
    listener.join()
    if failed or len(known()) < 2:
        raise Failed(f"{' '.join(command)} failed or ran out of time:\n{said[-2000:].decode(errors='replace')}")
    return Result({step: when - start for step, when in known().items()}, peak / 1e9)


def _used(process: psutil.Process | None) -> int:
    if CUDA:
        free, total = torch.cuda.mem_get_info()
        return total - free
    return sum(p.memory_info().rss for p in (process, *process.children(recursive=True))) if process else 0
