"""Reading datasets, timed as whole commands from start to exit with a warm file cache."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from synthetic import write_dataset

# Each reads every sidecar and prints how long that took, without its imports.
TIMED = "import sys, time; {0}; start = time.perf_counter(); {1}; print(time.perf_counter() - start)"
OURS = TIMED.format(
    "from tagloom.engine.dataset.formats import read_dataset, DatasetSettings",
    "read_dataset(DatasetSettings(sys.argv[1]))",
)
EVERYDREAM2 = TIMED.format("from data.dataset import Dataset", "Dataset.from_path(sys.argv[1])")
PYYAML = TIMED.format(
    "import pathlib, yaml", "[yaml.safe_load(path.read_bytes()) for path in pathlib.Path(sys.argv[1]).glob('*.yaml')]"
)


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[str, str, float, float]]:
    scale = 40 if options.tiny else 1
    folder = write_dataset(scratch / "first", 10_000 // scale, "yaml")
    rival, script = ("EveryDream2", EVERYDREAM2) if options.everydream2 else ("yaml.safe_load", PYYAML)
    ours, theirs = (
        float(subprocess.check_output([sys.executable, "-c", code, folder], cwd=start))
        for code, start in ((OURS, scratch), (script, options.everydream2 or scratch))
    )
    yield f"first scan of {10_000 // scale} YAML files, against {rival}", "s", ours, theirs

    count, firsts = 20_000 // scale, {}
    for suffix in ("yaml", "txt"):
        folder = write_dataset(scratch / suffix, count, suffix)
        rounds = [(captions(folder, indexed=False)[0], captions(folder, indexed=True)[0]) for _ in range(3)]
        firsts[suffix], second = map(statistics.median, zip(*rounds, strict=True))
        yield (
            f"`tagloom captions` on {count} {suffix} files: indexed, against the first time",
            "s",
            second,
            firsts[suffix],
        )

    seconds, megabytes = captions(write_dataset(scratch / "large", 5 * count, "txt"), indexed=False)
    yield f"{5 * count} txt files, against five times {count}", "s", seconds, 5 * firsts["txt"]
    yield f"{5 * count} txt files: peak memory, against the limit", "MB", megabytes, 1000
    small = write_dataset(scratch / "small", 20, "txt")
    yield "20 images, against the limit", "s", statistics.median(captions(small, False)[0] for _ in range(5)), 1


def captions(folder: Path, indexed: bool) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    if not indexed:
        shutil.rmtree(os.environ["TAGLOOM_CACHE"], ignore_errors=True)
    start, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "tagloom", "captions", str(folder), "--shuffle_tags", "--json"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, cwd=folder) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e6
