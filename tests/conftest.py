import gc
import json
import os
import shutil
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from kit import SD_FAMILIES, blank_configs, write_blank_model
from simulated_card import MIB, SimulatedCard

from tagloom import cli
from tagloom.engine.demo.dataset import write_shapes
from tagloom.engine.families.parts.layers import uncompiled
from tagloom.engine.training.placement import blocks, swapping
from tagloom.engine.training.tuning import ways

os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # else each worker, and each process that it starts, would take every core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# CI runs them with the full number once. Files are slow under Wine.
EXAMPLES = 25 if os.name == "nt" or sys.version_info < (3, 11) else 150
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=EXAMPLES)
settings.load_profile("seeded")


def pytest_collection_finish():
    """As in a worker, the collector is kept from sweeping the libraries' millions of objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()  # else Triton reports leaks at exit


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["TAGLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TAGLOOM_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "data"
    write_shapes(folder)
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A tiny diffusers folder for each family, with random weights."""
    root = tmp_path_factory.mktemp("models")
    for family in SD_FAMILIES:
        write_blank_model(root / family, family, blank_configs(family, tiny=True))
    return {family: root / family for family in SD_FAMILIES}


@pytest.fixture(scope="session")
def flux_folder(tmp_path_factory):
    write_blank_model(folder := tmp_path_factory.mktemp("flux"), "flux", blank_configs("flux", tiny=True))
    return folder


@pytest.fixture(scope="session")
def comfy(tmp_path_factory, cache):
    from comfy_host import Comfy

    yield (host := Comfy(tmp_path_factory.mktemp("comfy")))
    host.kill()
    shutil.rmtree(host.base)


@pytest.fixture
def simulate(monkeypatch, tmp_path):
    """Puts a simulated card in for the rest of the test, which fails if it breaks one of the card's rules."""
    if torch.__version__ < "2.9":
        pytest.skip("the simulated card needs torch 2.9")
    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path / "cache"))  # with no verdicts of another card
    monkeypatch.setattr(swapping, "_SLAB_BYTES", MIB)
    monkeypatch.setattr(ways, "why_no_compiler", lambda _: None)
    monkeypatch.setattr(blocks, "compiled", uncompiled)
    cards = []
    with ExitStack() as stack:

        def put_in(**options):
            cards.append(stack.enter_context(SimulatedCard(**options)))
            return cards[-1]

        yield put_in
    assert [fault for card in cards for fault in card.faults] == []


@pytest.fixture
def any_card(request):
    """A simulated card, or None where the machine has a real one."""
    return None if torch.cuda.is_available() else request.getfixturevalue("simulate")()


@pytest.fixture
def tagloom(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        records = [json.loads(line) for line in out.splitlines()] if "--json" in arguments else None
        return SimpleNamespace(code=code, out=out, err=err, records=records)

    return run
