"""What is held where is planned before any weight is read, and changes the result only where it must."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from itertools import groupby
from unittest.mock import Mock

import pytest
import torch
from kit import ROOT, loss_of, make_job, make_run, same_tensors, stepping, train_here, trained_weights
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from tagloom.engine.families.model import Model
from tagloom.engine.training.batch import Shape
from tagloom.engine.training.machine.hardware import Hardware
from tagloom.engine.training.objectives import Epsilon
from tagloom.engine.training.placement.footprint import Workload, count_footprint
from tagloom.engine.training.placement.placement import Placement
from tagloom.engine.training.placement.planner import fit_to_card
from tagloom.engine.training.placement.swapping import matrices_of
from tagloom.engine.training.starting import load
from tagloom.engine.training.step import Trainer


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
    stepper, planned = stepping(job)
    trainer = stepper.trainer
    large = planned[0].batches[0].stand_in(Shape(1, 48, 64))
    assert counted.outside + counted.kept.sum() == pytest.approx(held_bytes(trainer, large), rel=0.03)
    stepper.follow(Placement(1, checkpointed=tuple(range(len(counted.kept)))))
    assert counted.outside + counted.inputs.sum() == pytest.approx(held_bytes(trainer, large), rel=0.1)


def tighter_and_tighter(job):
    footprint = count_footprint(job.checkpoint, job.settings, Workload(1024, 1024), "bf16")
    plans = [fit_to_card(footprint, job.settings, 1 << 40)]
    while (plan := fit_to_card(footprint, job.settings, plans[-1].needed_bytes - 1)).spare_bytes >= 0:
        plans.append(plan)
    return plans


def test_memory_is_saved_first_by_splitting_and_then_block_by_block(data, models):
    plans = tighter_and_tighter(make_job(data, models["sdxl"], batch_size=4, base_8bit=False))
    assert [(plan.images_at_once, len(plan.checkpointed)) for plan in plans[:4]] == [(4, 0), (3, 0), (2, 0), (1, 0)]
    assert {plan.images_at_once for plan in plans[4:]} == {1}
    assert len(plans) > 8
    assert [bool(plan.swapped) for plan in plans] == sorted(bool(plan.swapped) for plan in plans)
    assert all(plan.graphs != bool(plan.swapped) for plan in plans)
    assert plans[-1].swapped


@pytest.mark.parametrize(
    ("base_8bit", "expected"), [(None, [None, "eight_bit"]), (False, [None]), (True, ["eight_bit"])]
)
def test_eight_bits_are_the_last_resort(data, flux_folder, base_8bit, expected):
    plans = tighter_and_tighter(make_job(data, flux_folder, resolution=128, base_8bit=base_8bit, int8_products=False))
    assert [storage for storage, _ in groupby(plan.storage for plan in plans)] == expected


def test_planning_reads_no_weights_and_loading_follows_it(data, flux_folder, monkeypatch):
    job = make_job(data, flux_folder, resolution=128, int8_products=False)
    with monkeypatch.context() as patch:
        patch.setattr(Model, "read", None)
        plan = fit_to_card(count_footprint(job.checkpoint, job.settings, Workload(128, 128), "fp32"), job.settings, 1)
    assert plan.storage == "eight_bit"
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1)
    trainer, _, stepper, _ = load(job, None, Mock())
    assert stepper.placement == replace(plan, graphs=False)  # they need a GPU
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
    tight = train_here(make_run(tmp_path / "b", data, models["sdxl"], batch_size=4, base_8bit=False))
    for words in (
        "passes of 1",
        "checkpointing is on",
        "blocks wait in RAM",
        "more than the card has free",
        "batch_size 1 with accumulation 4",
    ):
        assert words in tight.events.read_text()
    first, second = (torch.cat([w.flatten() for w in trained_weights(run).values()]) for run in (roomy, tight))
    assert (first - second).abs().mean() < 1e-6


def test_a_resumed_run_keeps_its_arithmetic_whatever_the_card_has_free(tmp_path, data, flux_folder, monkeypatch):
    for began_tight in (True, False):
        settings = {"resolution": 128, "steps": 4, "int8_products": False}
        runs = [make_run(tmp_path / f"{began_tight}{name}", data, flux_folder, **settings) for name in "ab"]
        monkeypatch.setattr(Hardware, "free_bytes", lambda _, tight=began_tight: 1 if tight else 1 << 40)
        train_here(runs[0])
        train_here(runs[1], stop_after=2)
        monkeypatch.setattr(Hardware, "free_bytes", lambda _, tight=began_tight: 1 << 40 if tight else 1)
        train_here(runs[1])
        assert runs[1].events.read_text().count("held in 8 bits") == (2 if began_tight else 0)
        assert same_tensors(*map(trained_weights, runs))


def test_running_out_of_memory_plans_again_and_goes_on(tmp_path, data, models, monkeypatch):
    plain = train_here(make_run(tmp_path / "plain", data, models["sdxl"], batch_size=4))
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1 << 40)
    run_pass = Trainer.run_pass

    def on_a_small_card(trainer, batch, updates):
        loss = run_pass(trainer, batch, updates)  # so that it leaves gradients behind
        if len(batch.latents) > 1:
            raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB")
        return loss

    monkeypatch.setattr(Trainer, "run_pass", on_a_small_card)
    run = train_here(make_run(tmp_path / "run", data, models["sdxl"], batch_size=4))
    assert "The card ran out of memory" in run.events.read_text()
    assert "8 bits" not in run.events.read_text()
    torch.testing.assert_close(trained_weights(run), trained_weights(plain), atol=2e-4, rtol=0)


def test_a_swapped_block_is_lent_its_weights_only_while_it_computes(data, models):
    stepper, (step, *_) = stepping(make_job(data, models["sdxl"], blocks_to_swap=1000))
    stepper.follow(replace(stepper.placement, prefetch=True))
    blocks = stepper.trainer.predictor.model.blocks()
    homes = {block: matrices_of(block) for block in blocks}
    lent = []

    def count(*_):
        lent.append([block for block in blocks if any(w is not homes[block][k] for k, w in matrices_of(block).items())])

    for block in blocks:
        (block.attn1.to_out[0] if hasattr(block, "attn1") else block.time_emb_proj).register_forward_hook(count)
    stepper.step(step.batches, 1)
    loss_of(stepper.trainer, step.batches[0])  # as samples and validation do, without gradients
    assert {len(some) for some in lent} == {1}
    assert {some[0] for some in lent} == set(blocks)
    count()
    assert lent[-1] == []


@pytest.mark.slow
def test_the_plan_is_told_before_any_weight_loads(tagloom, tmp_path, data, models):
    said = tagloom("plan", "--data", data, "--model", models["sdxl"], "--card", 8, "--blocks_to_swap", 3).out
    assert re.search(r"needs 0\.\d GB of VRAM, of 7\.0 GB free, and 3\.0 GB of RAM", said)
    assert re.search(r"3 of \d+ blocks wait in RAM", said)
    assert "CUDA graphs" not in said


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="counts with this torch's compiler and kernels")
def test_real_sizes_fit_the_cards_that_people_own():
    families = "sdxl,anima"  # the benchmark has all. test_main_job_on_a_card.py has FLUX
    command = [sys.executable, ROOT / "bench" / "run.py", "memory", "--json", "--played", "8", "--cases", families]
    lines = subprocess.check_output(command).splitlines()
    rows = {row["case"].partition(",")[0]: row for row in map(json.loads, lines)}
    assert all(row["ratio"] >= 1 for row in rows.values())  # also: compiled blocks keep no more than was planned
    played = [row for case, row in rows.items() if case.endswith("on 8 GB")]
    assert len(played) == 2
    assert all(row["spare_MB"] >= 400 and row["estimated_GiB"] <= 8 for row in played)
    assert all(row["graphs"] != bool(row["swapped_blocks"]) for case, row in rows.items() if "LoRA" in case)
    assert rows["sdxl LoRA on 12 GB"]["checkpointed_blocks"] == rows["anima LoRA on 16 GB"]["checkpointed_blocks"] == 0
    assert rows["sdxl keeps"]["ours"] < 4
    assert rows["anima keeps"]["ours"] < 7
