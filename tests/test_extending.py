"""A family, an adapter or an optimizer is one module and one line in a table."""

import re

import made_up
import pytest
import torch
from kit import ROOT, make_job, make_run, same_tensors, train_here
from safetensors.torch import load_file, save_file

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.runs.account import Account
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.adapters import ADAPTERS, AdapterSpec
from tagloom.engine.settings.optimizers import OPTIMIZERS, OptimizerSpec

QUICK = {"steps": 40, "learning_rate": 0.01, "warmup_steps": 0, "batch_size": 4}


@pytest.fixture
def paint(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "paint", made_up.PaintSpec())
    monkeypatch.setitem(ADAPTERS, "gains", AdapterSpec("A gain for each output", "made_up:Gains"))
    monkeypatch.setitem(OPTIMIZERS, "sign", OptimizerSpec("made_up:SignDescent", 0, {"boost": 2}))
    torch.manual_seed(0)
    save_file(made_up.paint_network().state_dict(), tmp_path / "paint.safetensors")
    return tmp_path / "paint.safetensors"


@pytest.mark.parametrize(
    "options", [{}, {"mode": "full"}, {"mode": "gains", "rank": None}, {"optimizer": "sign"}], ids=str
)
def test_a_made_up_family_learns_draws_and_resumes(tmp_path, data, paint, options):
    settings = QUICK | {"validation_images": 2, "samples": True} | options
    whole = train_here(make_run(tmp_path / "whole", data, paint, **settings))
    broken = train_here(train_here(make_run(tmp_path / "broken", data, paint, **settings), stop_after=7))
    account = Account.read(whole)
    assert account.progress.validation[40] < 0.98 * account.progress.validation[0]
    assert list(account.samples()) == [0, 40]
    assert same_tensors(load_file(whole.result), load_file(broken.result))


def test_a_made_up_adapter_and_optimizer_train_stable_diffusion(tmp_path, data, models, paint):
    settings = QUICK | {"steps": 1, "mode": "gains", "rank": None, "optimizer": "sign"}
    run = train_here(make_run(tmp_path / "run", data, models["sdxl"], **settings))
    assert run.job().describe_length().startswith("A gain for each output: 1 steps")
    gains = torch.cat(list(load_file(run.result).values()))
    assert (gains - 1).abs().median().item() == pytest.approx(2 * 0.01, rel=1e-4)
    with pytest.raises(TagloomError, match="rank does nothing without mode lora"):
        make_job(data, models["sdxl"], **settings | {"rank": 4})


def test_a_made_up_family_is_refused_the_settings_of_others(data, paint):
    with pytest.raises(TagloomError, match="clip_skip does not apply to paint models"):
        make_job(data, paint, clip_skip=2)


@pytest.mark.parametrize("name", ["mode", "optimizer"])
def test_an_unknown_name_is_an_error(name):
    with pytest.raises(TagloomError, match=f"{name} cannot be 'other'"):
        TrainSettings(**{name: "other"})


def test_a_run_of_an_unknown_family_is_an_error(tmp_path, data, paint, monkeypatch):
    run = make_run(tmp_path / "run", data, paint)
    monkeypatch.delitem(FAMILIES, "paint")
    with pytest.raises(TagloomError, match="knows no 'paint' models"):
        run.job()


def test_only_the_families_know_a_familys_name():
    names = re.compile("|".join(f'"{name}"' for name in FAMILIES))
    sources = [path for folder in ("engine", "nodes", "ui") for path in (ROOT / folder).rglob("*.py")]
    knowing = [path for path in [*sources, *ROOT.glob("*.py")] if names.search(path.read_text("utf-8"))]
    translating = ("engine", "configs")  # from other trainers' names for them
    assert {path.relative_to(ROOT).parts[:2] for path in knowing} == {("engine", "families"), translating}
