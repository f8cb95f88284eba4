import importlib.metadata
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from kit import ROOT, write

from tagloom import install
from tagloom.engine.errors import not_installed
from tagloom.engine.packages import requirement


@pytest.mark.parametrize(
    ("torch", "transformers", "expected"),
    [
        ("2.1.2+cu121", "4.30.2", "diffusers==0.31.0"),
        ("2.6.0", "4.30.2", "diffusers==0.31.0"),
        ("2.3.1", "4.46.1", "diffusers==0.31.0"),
        ("2.11.0", "4.57.6", "diffusers"),
        ("2.9.1", "5.27.1", "diffusers>=0.37"),
    ],
)
def test_diffusers_is_chosen_to_fit_the_host(torch, transformers, expected):
    assert requirement("diffusers", {"torch": torch, "transformers": transformers}) == expected


def test_only_missing_packages_are_added_and_installed_ones_are_held(monkeypatch):
    calls = []
    monkeypatch.setattr(subprocess, "call", lambda c: calls.append((c[-1], Path(c[c.index("-c") + 1]).read_text())))
    install.main()
    assert calls == []
    monkeypatch.setattr(install, "NEEDED", ["tqdm", "absent-package"])
    install.main()
    ((wanted, constraints),) = calls
    assert wanted == "absent-package"
    assert f"numpy==={importlib.metadata.version('numpy')}" in constraints.splitlines()


def test_the_remedy_for_a_missing_package_holds_the_installed_ones():
    command = shlex.split(not_installed("bs4").problem.remedy.partition(": ")[2])
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert command[-1] == "beautifulsoup4"
    constraints = Path(command[command.index("-c") + 1]).read_text()
    assert f"torch==={importlib.metadata.version('torch')}" in constraints.splitlines()


@pytest.fixture
def checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "tagloom-demo*")
    return shutil.copytree(ROOT, tmp_path / "tag-loom (copy)", ignore=ignored)


def test_a_checkout_runs_its_own_code_under_any_name(checkout):
    write(checkout, {"__init__.py": '__version__ = "the copy"'})
    assert "the copy" in subprocess.check_output([sys.executable, checkout / "__main__.py", "--version"], text=True)


def test_the_wheel_holds_every_file_of_the_package(checkout, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, checkout], check=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = [path for part in ("engine", "nodes", "ui") for path in (checkout / part).rglob("*") if path.is_file()]
    assert {f"tagloom/{path.relative_to(checkout).as_posix()}" for path in [*files, checkout / "__main__.py"]} <= packed


@pytest.mark.parametrize(("torch", "expected"), [("2.8.0+cu128", ["triton-windows==3.4.*"]), ("2.1.2", [])])
def test_on_windows_a_webui_gets_the_triton_that_fits_and_starts_without_it(monkeypatch, torch, expected):
    calls = []
    monkeypatch.setattr(subprocess, "call", lambda command: calls.append(command[-1]) or 1)
    monkeypatch.setattr(install, "sys", SimpleNamespace(platform="win32", executable="python"))
    monkeypatch.setattr(install, "metadata", SimpleNamespace(version=lambda _: torch))
    monkeypatch.setattr(install, "find_spec", lambda _: None)
    assert not install.main()
    assert calls == expected
