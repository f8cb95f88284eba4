"""An adapter at another strength, switched off, and over a frozen LoRA, against a model with the change merged in."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from kit import gap, loaded, make_job, ready
from safetensors.torch import save_file
from torch._dynamo.backends.debugging import aot_eager_decomp_partition

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import open_model
from tagloom.engine.training.machine.hardware import Hardware
from tagloom.engine.training.placement.compiling import compiled
from tagloom.engine.training.placement.loading import load_predictor
from tagloom.engine.training.placement.placement import Placement

ADAPTERS = {
    "lora": {"conv_rank": 2, "train_norms": True},
    "dora": {"dora": True, "conv_rank": 2},
    "lokr": {"mode": "lokr", "lokr_factor": 4, "rank": 2},
    "loha": {"mode": "loha"},
}
TIME = torch.tensor([500])


def shake(adapter):
    adapter.flat.data += 0.05 * torch.randn(adapter.flat.shape, generator=torch.manual_seed(1))


def predictor_of(job, placement=None, beneath=None, changes=None):
    """`changes` are added to the model's weights as they are read."""
    model = open_model(job.checkpoint, job.settings)
    read = model.read
    if changes:
        model.read = lambda *given: ((name, weight + changes.get(name, 0)) for name, weight in read(*given))
    hardware = Hardware(torch.device("cpu"), "fp32")
    return load_predictor(model, job.settings, hardware, placement or Placement(1), 0, beneath)[0]


def predict(predictor, batch):
    with torch.no_grad():
        return predictor.predict(batch.noise, TIME, predictor.conditioning(batch))


def gradient(predictor, batch):
    with predictor.adapter.bound():
        return torch.autograd.grad(predictor.loss(batch), predictor.adapter.flat)[0]


def write_lora(path, model):
    """On two layers in three, so that some fused ones have it in part. Returns the changes by the weights' names."""
    torch.manual_seed(0)
    tensors = {}
    changes = {}
    for number, (name, (network, layer)) in enumerate(model.lora_targets(False, True, True).items()):
        if number % 3:
            weight = network.get_submodule(layer).weight
            down = 0.1 * torch.randn(2, *weight.shape[1:])
            up = 0.1 * torch.randn(len(weight), 2, *[1] * (weight.dim() - 2))
            tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
            tensors[f"{name}.alpha"] = torch.tensor(3.0)
            changes[f"{layer}.weight"] = 3 / 2 * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    save_file(tensors, path)
    return changes


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_switched_off_it_is_the_base_model_and_the_pass_around_it_is_unharmed(data, models, adapter):
    trainer, (batch,) = ready(make_job(data, models["sd15"], steps=1, **ADAPTERS[adapter]))
    predictor = trainer.predictor
    shake(trainer.adapter)
    plain = loaded(models["sd15"])
    base = plain.predict(batch.noise, TIME, plain.encode_text(batch.tokens))
    expected = gradient(predictor, batch)
    with trainer.adapter.bound():
        loss = predictor.loss(batch)
        with trainer.adapter.disabled():
            assert gap(predict(predictor, batch), base) < 1e-5
        assert gap(predict(predictor, batch), base) > 1e-3
        assert torch.autograd.grad(loss, trainer.adapter.flat)[0].equal(expected)


def test_a_strength_gives_so_much_of_the_change(data, models):
    job = make_job(data, models["sd15"], steps=1, alpha=2)
    trainer, (batch,) = ready(job)
    shake(trainer.adapter)
    factors = trainer.adapter.parameters
    changes = {}
    for name, (network, path) in loaded(models["sd15"]).lora_targets(False).items():
        change = factors[f"{name}.lora_up.weight"].flatten(1) @ factors[f"{name}.lora_down.weight"].flatten(1)
        changes[f"{path}.weight"] = -0.7 * 2 / 4 * change.detach().view_as(network.get_submodule(path).weight)
    merged = predictor_of(job, changes=changes)
    with trainer.adapter.scaled(-0.7), merged.adapter.bound():
        assert gap(predict(trainer.predictor, batch), predict(merged, batch)) < 1e-5


def test_a_full_fine_tune_says_that_it_cannot_be_switched_off(data, models):
    trainer, _ = ready(make_job(data, models["sd15"], steps=1, mode="full"))
    with pytest.raises(TagloomError, match="no copy of the base model"):
        trainer.adapter.disabled()


@pytest.mark.parametrize(
    ("family", "adapter", "placement"),
    [
        *(("sd15", adapter, Placement(1)) for adapter in ADAPTERS),
        ("flux", "loha", Placement(1, swapped=(0, 1))),
        ("flux", "plain", Placement(1, storage="eight_bit")),
        pytest.param("flux", "plain", Placement(1, compiled=True), marks=pytest.mark.slow),
    ],
    ids=[*ADAPTERS, "swapped", "8 bits", "compiled"],
)
def test_over_a_frozen_lora_it_trains_as_on_the_merged_model(
    tmp_path, data, models, flux_folder, monkeypatch, family, adapter, placement
):
    if placement.compiled and torch.__version__ < "2.6":
        pytest.skip("needs torch 2.6")
    compiled.cache_clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=aot_eager_decomp_partition))
    folder = models.get(family, flux_folder)
    job = make_job(data, folder, steps=1, resolution=128, **ADAPTERS.get(adapter, {}))
    _, (batch,) = ready(job)
    changes = write_lora(tmp_path / "beneath.safetensors", loaded(folder))
    over = predictor_of(job, placement, tmp_path / "beneath.safetensors")
    merged = predictor_of(job, replace(placement, compiled=False), changes=changes)
    bare = predictor_of(job, replace(placement, compiled=False))
    assert over.adapter.file_tensors().keys() == bare.adapter.file_tensors().keys()
    for predictor in (over, merged, bare):
        shake(predictor.adapter)
    expected = gradient(merged, batch)
    bound = 0.03 if placement.storage else 1e-4  # the merged weights are rounded differently
    assert gap(gradient(over, batch), expected) < bound < gap(gradient(bare, batch), expected) / 3
    compiled.cache_clear()
    with over.frozen.scaled(0), over.adapter.disabled(), bare.adapter.disabled():
        assert gap(predict(over, batch), predict(bare, batch)) < 1e-5
