"""What is held where is planned before any weight is read, and changes the result only where it must."""

from dataclasses import replace
from itertools import groupby
from unittest.mock import Mock

import pytest
import torch
from kit import make_job, make_run, ready, same_tensors, train_here, trained_weights
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from tagloom.engine.families.model import Model
from tagloom.engine.training.machine.hardware import Hardware
from tagloom.engine.training.objectives import Epsilon
from tagloom.engine.training.placement.footprint import Workload, count_footprint
from tagloom.engine.training.placement.loading import checkpoint_block
from tagloom.engine.training.placement.plan import Card, fit_to_card, plan_placement


def held_bytes(trainer, batch):
    """What a forward pass leaves allocated, seen from outside: the tensors that it made and that still live."""
    made = {}

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            given = {StorageWeakRef(t.untyped_storage()) for t in args if torch.is_tensor(t)}
            for tensor in filter(torch.is_tensor, result if isinstance(result, tuple) else [result]):
                if (storage := StorageWeakRef(tensor.untyped_storage())) not in given:
                    made[storage] = tensor.untyped_storage().nbytes()
            return result

    with trainer.adapter.bound(), Watch():
        loss = trainer.predictor.loss(batch)
    assert loss.requires_grad
    return sum(size for storage, size in made.items() if not storage.expired())


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch keeps the attention matrix on a CPU")
@pytest.mark.parametrize("mode", ["lora", "full"])
def test_counted_activations_are_those_that_a_pass_holds(data, models, mode):
    job = make_job(data, models["sdxl"], mode=mode)
    counted = count_footprint(job.checkpoint, job.settings, Workload(384, 512), "fp32").activations
    trainer, (batch, *_) = ready(job)
    large = batch.stand_in((1, 48, 64))
    assert counted.outside + counted.kept.sum() == pytest.approx(held_bytes(trainer, large), rel=0.03)
    for block in trainer.predictor.model.blocks():
        checkpoint_block(block)
    assert counted.outside + counted.inputs.sum() == pytest.approx(held_bytes(trainer, large), rel=0.1)


def tighter_and_tighter(job):
    footprint = count_footprint(job.checkpoint, job.settings, Workload(1024, 1024), "bf16")
    plans = [fit_to_card(footprint, job.settings, 1 << 40)]
    while (plan := fit_to_card(footprint, job.settings, plans[-1].needed_bytes - 1)).spare_bytes >= 0:
        plans.append(plan)
    return plans


def test_memory_is_saved_first_by_splitting_and_then_block_by_block(data, models):
    plans = tighter_and_tighter(make_job(data, models["sdxl"], batch_size=4))
    assert [(plan.images_at_once, len(plan.checkpointed)) for plan in plans[:4]] == [(4, 0), (3, 0), (2, 0), (1, 0)]
    assert {plan.images_at_once for plan in plans[4:]} == {1}
    assert len(plans) > 8
    assert not any(plan.eight_bit for plan in plans)


@pytest.mark.parametrize(("base_8bit", "expected"), [(None, [False, True]), (False, [False]), (True, [True])])
def test_eight_bits_are_the_last_resort(data, flux_folder, base_8bit, expected):
    plans = tighter_and_tighter(make_job(data, flux_folder, resolution=128, base_8bit=base_8bit))
    assert [eight_bit for eight_bit, _ in groupby(plan.eight_bit for plan in plans)] == expected


def test_planning_reads_no_weights_and_loading_follows_it(data, flux_folder, monkeypatch):
    job = make_job(data, flux_folder, resolution=128)
    with monkeypatch.context() as patch:
        patch.setattr(Model, "read", None)
        plan = plan_placement(job.checkpoint, job.settings, Workload(128, 128), Card(1, "fp32"))
    assert plan.eight_bit
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1)
    trainer, _ = ready(job)
    assert replace(trainer.placement, needed_bytes=0) == replace(plan, needed_bytes=0)
    assert any(weight.dtype == torch.int8 for weight in trainer.predictor.model.denoiser.parameters())


def test_samples_that_run_out_of_memory_do_not_end_the_run(tmp_path, data, models, monkeypatch):
    plain = train_here(make_run(tmp_path / "plain", data, models["sd15"], ema_decay=0.9))
    monkeypatch.setattr(Epsilon, "denoise", Mock(side_effect=RuntimeError("CUDA out of memory.")))
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], ema_decay=0.9, samples=True, sample_every=2))
    assert "The samples of step 2 did not fit the card" in run.events.read_text()
    assert same_tensors(load_file(run.result), load_file(plain.result))


def test_a_full_card_changes_the_plan_and_not_the_result(tmp_path, data, models, monkeypatch):
    roomy = train_here(make_run(tmp_path / "a", data, models["sdxl"], batch_size=4))
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1)
    tight = train_here(make_run(tmp_path / "b", data, models["sdxl"], batch_size=4))
    for words in (
        "passes of 1",
        "checkpointing is on",
        "more than the card has free",
        "batch_size 1 with accumulation 4",
    ):
        assert words in tight.events.read_text()
    first, second = (torch.cat([w.flatten() for w in trained_weights(run).values()]) for run in (roomy, tight))
    assert (first - second).abs().mean() < 1e-6
