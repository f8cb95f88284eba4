"""How the launcher ends its workers. They are small stand-ins, so that no torch has to start."""

import subprocess
import sys

import pytest
from kit import write

pytestmark = pytest.mark.windows

LAUNCHER = """
import sys
from tagloom.engine.training.machine import launcher
launcher.own_command = lambda *arguments: [sys.executable, "worker.py", str(arguments[-1])]
sys.exit(launcher.launch(".", "0", "2"))
"""
WORKER = """
import os, pathlib, sys, time
from tagloom.engine.jobs.stop import Stop
if os.environ["RANK"] == "1":
    while not os.path.exists("training"):
        time.sleep(0.05)
    sys.exit(3)
stop = Stop(pathlib.Path("stop"), int(sys.argv[1]), print)
stop.wait_for_saves()
pathlib.Path("training").touch()
while not stop.wanted:
    time.sleep(0.05)
pathlib.Path("saved").touch()
"""


def test_when_one_worker_dies_the_others_get_time_to_save(tmp_path):
    write(tmp_path, {"worker.py": WORKER})
    assert subprocess.run([sys.executable, "-c", LAUNCHER], cwd=tmp_path, timeout=120).returncode == 3
    assert (tmp_path / "saved").exists()
    assert not (tmp_path / "stop").exists()  # it would pass the failure off as the user's wish
