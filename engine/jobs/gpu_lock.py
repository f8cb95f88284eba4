"""A lock for each card, which all of the user's Tagloom processes share. The system lets go when its holder dies."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import BaseFileLock, FileLock, Timeout

from ..files import cache_folder

_RETRY_SECONDS = 0.2
_EXIT_SECONDS = 15


class _Holder(NamedTuple):
    title: str = "another job"
    pid: int | None = None


@contextmanager
def holding_gpus(title: str, count: int, waiting: Callable[[str], object]) -> Iterator[None]:
    """The first `count` that this process sees. While another job has one, `waiting` is told its title."""
    with ExitStack() as held:
        for path in sorted(_lock_paths(count)):  # in one order, so that no two jobs wait for each other
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path)
            _acquire(lock, path, waiting)
            held.callback(lock.release)
            with suppress(OSError):  # it only helps those who wait
                path.with_suffix(".txt").write_text(f"{os.getpid()} {title}", encoding="utf-8")
        yield


def gpu_holder() -> str | None:
    """The title of the job that has the first card."""
    (path,) = _lock_paths(1)
    if not path.exists():
        return None
    lock = FileLock(path)
    if not _try_to_acquire(lock):
        return _holder(path).title
    lock.release()
    return None


def _lock_paths(count: int) -> set[Path]:
    """With the machine's name, since several may share one cache."""
    folder = cache_folder() / "tagloom-gpus"
    cards = [str(number) for number in range(count)]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        cards = visible.split(",")[:count]
    names = (re.sub(r"\W", "-", f"{socket.gethostname()}-{card.strip()}") for card in cards)
    return {folder / f"{name}.lock" for name in names}


def _acquire(lock: BaseFileLock, path: Path, waiting: Callable[[str], object]) -> None:
    last = None
    while not _try_to_acquire(lock):
        holder = _holder(path)
        if holder != last:
            waiting(holder.title)
        last = holder
        time.sleep(_RETRY_SECONDS)
    if last and last.pid:  # the card's memory comes free only with its exit, and a plan would count it as taken
        with suppress(psutil.Error):
            psutil.Process(last.pid).wait(_EXIT_SECONDS)


def _try_to_acquire(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return False
    return True


def _holder(lock_path: Path) -> _Holder:
    try:
        pid, title = lock_path.with_suffix(".txt").read_text("utf-8").split(" ", 1)
        return _Holder(title, int(pid))
    except (OSError, ValueError):  # it is being written
        return _Holder()
