"""Starting a worker for each card of this machine, and ending them together.

torchrun would let them meet at a port on every network interface, and torch unpickles what it finds there. Here they
meet in a private file, and then talk on loopback.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from ...errors import TagloomError
from ...jobs.processes import kill_with_children, own_command
from ...jobs.stop import END_VARIABLE, Stop
from ...runs.run import Run

STORE_VARIABLE = "TAGLOOM_STORE"
_GRACE = 30  # seconds for a save that is under way when another worker dies


def launch(folder: str, starter: str, processes: str) -> int:
    """Returns the exit code of the first worker that fails, or 0. They stop when `starter` or this process ends."""
    run = Run(Path(folder))
    stop = Stop(None, int(starter), report_end=lambda: None)
    stop.wait_for_saves()
    command = own_command("worker", folder, os.getpid())
    workers = []
    with TemporaryDirectory(prefix="tagloom-", ignore_cleanup_errors=True) as private:
        end_request = Path(private, "end")
        team = _team_environment(int(processes), Path(private, "store")) | {END_VARIABLE: str(end_request)}
        try:
            for rank in range(int(processes)):
                environment = team | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                workers.append(subprocess.Popen(command, stdout=sys.stdout, stderr=sys.stderr, env=environment))
            code = _wait(workers, run, stop)
        finally:
            _end(workers, end_request)
    return code if code >= 0 else 128 - code  # a signal's number, as shells report it


def _team_environment(size: int, store: Path) -> dict[str, str]:
    loopback = _loopback_interface()
    environment = dict(os.environ)
    environment.setdefault("OMP_NUM_THREADS", "1")  # else each worker would take every core
    environment.pop("NCCL_COMM_ID", None)  # an address to listen on, which would win over the interface
    return environment | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        STORE_VARIABLE: str(store),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def _loopback_interface() -> str:
    """`lo` on Linux, `lo0` on macOS, and a longer name on Windows."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == "127.0.0.1" for entry in addresses):
            return name
    raise TagloomError("Several processes need the address 127.0.0.1, which this machine lacks. Set processes to 1.")


def _wait(workers: list[subprocess.Popen[bytes]], run: Run, stop: Stop) -> int:
    while True:
        codes = [worker.poll() for worker in workers]
        if failures := [code for code in codes if code]:
            return min(failures)  # a kill is the cause, and the others' errors follow from it
        if None not in codes:
            return 0
        if stop.wanted:
            run.stop_request.touch()
        time.sleep(0.1)


def _end(workers: list[subprocess.Popen[bytes]], request: Path) -> None:
    """They are asked with a file, since on Windows `terminate` kills at once."""
    deadline = time.monotonic() + _GRACE
    with suppress(OSError):  # on a full disk they must end all the same
        request.touch()
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(deadline - time.monotonic())
        kill_with_children(worker)
        worker.wait()
