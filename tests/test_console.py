"""The terminal that training was started from goes away."""

import os
import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest
from kit import TAGLOOM, make_run, wait_for

from tagloom.engine.jobs.events import EventReader
from tagloom.engine.runs.worker import Worker

POSIX = pytest.mark.skipif(os.name == "nt", reason="needs a pty and SIGHUP")
# The values of Microsoft's process creation flags.
WINDOWS_FLAGS = {
    "DETACHED_PROCESS": 0x8,
    "CREATE_NEW_CONSOLE": 0x10,
    "CREATE_NEW_PROCESS_GROUP": 0x200,
    "CREATE_BREAKAWAY_FROM_JOB": 0x1000000,
    "CREATE_NO_WINDOW": 0x8000000,
}
# Runs its arguments as a shell in a terminal window does, with stdin as their controlling terminal.
IN_TERMINAL = """
import fcntl, os, signal, sys, termios
os.setsid()
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@POSIX
@pytest.mark.parametrize(("command", "processes"), [("resume", 2), ("worker", 1)])
@pytest.mark.slow
def test_closing_the_terminal_saves_and_ends_every_process(tmp_path, data, models, command, processes):
    run = make_run(tmp_path / "run", data, models["sd15"], steps=10**6, processes=processes)
    events = EventReader(run.events)
    window, terminal = os.openpty()
    arguments = [sys.executable, "-c", IN_TERMINAL, *TAGLOOM, command, run.folder]
    starter = psutil.Popen(arguments, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    try:
        wait_for(lambda: events.read().losses)
        family = [starter, *starter.children(recursive=True)]
    finally:
        os.close(window)
    wait_for(lambda: all(map(has_ended, family)))
    starter.wait()
    progress = events.read()
    assert progress.status == "stopped"
    assert progress.step == progress.losses[-1][0]
    assert run.save_at(progress.step).exists()


@POSIX
def test_a_worker_under_nohup_still_ignores_a_hangup():
    script = (
        "import signal; from tagloom.engine.jobs.stop import Stop; stop = Stop(None, 0, print);"
        "stop.wait_for_saves(); signal.raise_signal(signal.SIGHUP); print(stop.wanted)"
    )
    assert subprocess.check_output(["nohup", sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize("job_holds_on", [False, True])
def test_on_windows_the_worker_gets_a_hidden_console_of_its_own(tmp_path, data, models, monkeypatch, job_holds_on):
    started = []

    def create_process(command, creationflags, **_):
        flags = {name for name, value in WINDOWS_FLAGS.items() if creationflags & value}
        if job_holds_on and "CREATE_BREAKAWAY_FROM_JOB" in flags:
            raise PermissionError("Access is denied")
        started.append(flags)
        return Mock()

    run = make_run(tmp_path / "run", data, models["sd15"])
    with monkeypatch.context() as windows:
        for name, value in WINDOWS_FLAGS.items():
            windows.setattr(subprocess, name, value, raising=False)
        windows.setattr(subprocess, "Popen", create_process)
        windows.setattr(sys, "platform", "win32")
        Worker(run)
    expected = {"CREATE_NO_WINDOW", "CREATE_NEW_PROCESS_GROUP"}
    if not job_holds_on:
        expected.add("CREATE_BREAKAWAY_FROM_JOB")
    assert started == [expected]
