"""Keeping the cache within its size limit. The files that were used longest ago go first."""

import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .files import cache_folder, remove_unfinished
from .settings import Setting

_LIMIT = Setting("TAGLOOM_CACHE_GB", float, 20, "")
_PARTS = ("latents", "masks", "checkpoints", "index")  # TAGLOOM_CACHE may name a folder that holds other things too


@contextmanager
def using_cache() -> Iterator[None]:
    """While a worker is in here, no other removes anything."""
    (users := cache_folder() / "users").mkdir(parents=True, exist_ok=True)
    own = FileLock(users / f"{os.getpid()}-{uuid.uuid4().hex[:8]}")
    with _door():
        own.acquire()
    try:
        yield
    finally:
        own.release()


def trim_cache(needed: Collection[Path]) -> None:
    """What is `needed` stays, even beyond the limit."""
    excess = -1e9 * _LIMIT.parse(os.environ.get(_LIMIT.name) or _LIMIT.default)
    with _door():
        if sum(map(_is_held, list(cache_folder().glob("users/*")))) > 1:
            return
        for part in _PARTS[:2]:  # only workers write these
            remove_unfinished(cache_folder() / part)
        files = []
        for path in (path for part in _PARTS for path in (cache_folder() / part).glob("*/*.*")):
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        excess += sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if excess > 0 and path not in needed:
                with suppress(OSError):
                    path.unlink()
                    excess -= size


def _door() -> FileLock:
    return FileLock(cache_folder() / "door")


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            pass
    except Timeout:
        return True
    path.unlink(missing_ok=True)
    return False
