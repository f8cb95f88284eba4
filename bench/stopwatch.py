"""Timing a trainer from outside, by its progress bar."""

import math
import os
import re
import subprocess
import threading
import time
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
        return (self.times[last] - self.times[first]) / (last - first)

    @property
    def first_step(self) -> float:
        """On a GPU, Tagloom reports every tenth step."""
        return self.times[min(self.times)] - (min(self.times) - 1) * self.pace


def watch(command: list[str], enough: float = math.inf, folder: Path | None = None) -> Result:
    """Notes when each step's loss is printed. It is ended after `enough` steps, which saves waiting for its files."""
    idle, peak, times, said = _used(None), [0], {}, b""
    environment = os.environ | {"TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}  # else a bar skips quick steps
    start = time.time()
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def sample() -> None:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak[0] = max(peak[0], _used(process) - idle)
            time.sleep(0.1)

    (sampler := threading.Thread(target=sample)).start()
    while max(times, default=0) < enough and (more := os.read(process.stdout.fileno(), 1 << 16)):
        said = said[-4000:] + more
        for step in re.findall(rb"steps?:.*? (\d+)/\d+ \[", more):
            times.setdefault(int(step), time.time() - start)
    if max(times, default=0) >= enough:
        for member in (*process.children(recursive=True), process):
            member.kill()
    elif process.wait():
        raise SystemExit(f"{' '.join(command)} failed:\n{said.decode(errors='replace')}")
    sampler.join()
    times.pop(0, None)
    return Result(times, peak[0] / 1e9)


def _used(process: psutil.Process | None) -> int:
    if CUDA:
        free, total = torch.cuda.mem_get_info()
        return total - free
    return sum(p.memory_info().rss for p in (process, *process.children(recursive=True))) if process else 0
