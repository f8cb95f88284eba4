"""A family, an adapter, an optimizer, a storage or a condition is one module and one line in a table."""

from unittest.mock import Mock

import made_up
import pytest
import torch
from kit import gap, make_job, make_run, ready, same_tensors, train_here
from safetensors.torch import load_file, save_file
from torch import nn

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.runs.account import Account
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.adapters import ADAPTERS, AdapterSpec
from tagloom.engine.settings.optimizers import OPTIMIZERS, OptimizerSpec
from tagloom.engine.training.batch import Shape
from tagloom.engine.training.conditions import CONDITIONS
from tagloom.engine.training.machine.hardware import Hardware
from tagloom.engine.training.placement.storages import STORAGES
from tagloom.engine.training.starting import load
from tagloom.engine.weights.storage import QuantisedLinear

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


def test_a_made_up_condition_reaches_the_model_in_steps_validation_and_samples(tmp_path, data, paint, monkeypatch):
    weights = load_file(paint)
    silent = {
        name: torch.zeros_like(weight) if "canvas" in name else weight.clone() for name, weight in weights.items()
    }
    save_file(silent, model := tmp_path / "silent.safetensors")
    monkeypatch.setitem(CONDITIONS, "answer", made_up.ANSWER)
    seen = []
    predict = made_up.Paint.predict

    def watched(self, noisy, time, conditioning):
        seen.append(conditioning["answer"].shape == noisy.shape)
        return predict(self, noisy, time, conditioning)

    monkeypatch.setattr(made_up.Paint, "predict", watched)
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1 << 40)  # so that it is planned for, too
    run = train_here(make_run(tmp_path / "run", data, model, batch_size=3, validation_images=2, samples=True))
    progress = Account.read(run).progress
    assert {*dict(progress.losses).values(), *progress.validation.values()} == {0}
    assert progress.samples
    assert all(seen)
    _, (batch, *_) = ready(run.job())
    assert batch.stand_in(Shape(2, 5, 7)).conditions["answer"].shape == (2, 3, 5, 7)


@pytest.mark.parametrize("options", [{}, {"dora": True}, {"mode": "lokr"}, {"mode": "loha"}], ids=str)
def test_a_made_up_storage_trains_as_its_rounded_weights_would(data, models, monkeypatch, options):
    def gradient():
        trainer, (batch,) = ready(make_job(data, models["sd15"], steps=1, **options))
        trainer.run_pass(batch)
        return trainer.adapter.flat.grad

    def rounded(storage, weight, bias):
        layer = nn.Linear(*reversed(weight.shape))
        layer.weight.data = storage.dequantise(*storage.quantise(weight))
        layer.bias = bias
        return layer

    exact = gradient()
    monkeypatch.setitem(STORAGES, "nibbles", made_up.Nibbles(wanted=True))
    packed = gradient()
    monkeypatch.setattr(QuantisedLinear, "of", rounded)
    assert gap(packed, gradient()) < 1e-4
    assert gap(packed, exact) > 0.01


def test_a_made_up_storage_is_planned_for_and_kept_on_resuming(tmp_path, data, models, monkeypatch):
    monkeypatch.setitem(STORAGES, "nibbles", made_up.Nibbles(wanted=None))
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1)
    whole = train_here(make_run(tmp_path / "whole", data, models["sd15"]))
    assert made_up.Nibbles.note in Account.read(whole).progress.notes
    broken = train_here(make_run(tmp_path / "broken", data, models["sd15"]), stop_after=1)
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1 << 40)
    _, _, stepper, _ = load(broken.job(), broken.latest_state(), Mock())
    assert stepper.placement.storage == "nibbles"
    assert not stepper.placement.swapped
