import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from kit import SD_FAMILIES, blank_configs, write_blank_model

from tagloom import cli
from tagloom.engine.demo.dataset import write_shapes

os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # else each worker, and each process that it starts, would take every core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["TAGLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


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
def tagloom(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        records = [json.loads(line) for line in out.splitlines()] if "--json" in arguments else None
        return SimpleNamespace(code=code, out=out, err=err, records=records)

    return run
