"""Training on a simulated card that is short of memory, shared with other programs, or old."""

import gc
import re
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from kit import blank_configs, gap, make_job, make_run, stepping, train_here, write, write_blank_model
from overflowing import write_overflowing_model
from simulated_card import MIB

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.checkpoint import Checkpoint
from tagloom.engine.families.model import Model
from tagloom.engine.families.parts.autoencoders import Vae
from tagloom.engine.families.table import FAMILIES, open_model
from tagloom.engine.report import measuring
from tagloom.engine.runs.account import Account
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.estimate import estimate
from tagloom.engine.training.machine.hardware import Hardware
from tagloom.engine.training.placement import swapping
from tagloom.engine.training.placement.footprint import Workload, count_footprint
from tagloom.engine.training.placement.loading import load_predictor
from tagloom.engine.training.placement.placement import Placement
from tagloom.engine.training.predictor import Predictor
from tagloom.engine.training.process import explain
from tagloom.engine.training.step import Trainer
from tagloom.engine.weights.eight_bit import EIGHT_BIT, INT8, INT8_IN_PARTS
from tagloom.engine.weights.storage import QuantisedLinear

CUDA = torch.device("cuda")
FULL = "CUDA out of memory. Tried to allocate 20.00 MiB"
PLAIN = {"device": "cuda", "resolution": 128, "autotune": False}


def progress(run):
    return Account.read(run).progress


def said(run):
    return "\n".join(progress(run).notes)


def real_width(family, **depths):
    configs = blank_configs(family, tiny=False)
    configs["transformer"] |= depths
    return Checkpoint("", "", family, 1024, 1, configs), FAMILIES[family].complete(TrainSettings(rank=4), 1024)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "depths", "eight_bit"),
    [("anima", {"num_layers": 8}, False), ("flux", {"num_layers": 2, "num_single_layers": 4}, True)],
)
def test_loading_leaves_no_holes(simulate, family, depths, eight_bit):
    checkpoint, settings = real_width(family, **depths)
    card = simulate(hollow=True)
    model = open_model(checkpoint, settings)
    model.read = lambda _, expected: ((name, torch.zeros(like.shape)) for name, like in expected.items())
    load_predictor(
        model, settings, Hardware(CUDA, "bf16"), Placement(1, storage="eight_bit" if eight_bit else None), seed=0
    )
    torch.cuda.empty_cache()
    assert card.allocator.reserved - card.allocator.allocated < 48 * MIB


def test_swapped_blocks_come_to_the_same_two_places(simulate, data, flux_folder):
    simulate()
    stepper, planned = stepping(make_job(data, flux_folder, blocks_to_swap=3, steps=2, **PLAIN))
    places = set()
    for block in stepper.trainer.predictor.model.blocks():
        (block.norm1 if hasattr(block, "norm1") else block.norm).linear.register_forward_hook(
            lambda layer, *_: places.add(layer.weight.untyped_storage().memory.number)
        )
    for number, step in enumerate(planned, 1):
        stepper.step(step.batches, number)
    assert len(places) == 2


@pytest.mark.slow
def test_what_8_bit_products_hold_for_a_moment_is_counted(simulate):
    checkpoint, settings = real_width("flux", num_layers=0, num_single_layers=1)
    footprint = count_footprint(checkpoint, settings, Workload(1024, 1024), "bf16")
    saved = footprint.storages["eight_bit"].savings.sum()
    counted = footprint.peak(Placement(1, storage="eight_bit")) - (footprint.peak(Placement(1)) - saved)
    simulate(hollow=True)
    layer = QuantisedLinear.of(EIGHT_BIT, torch.zeros(3072, 15360, dtype=torch.bfloat16, device=CUDA))  # its widest
    held = []
    for multiply, width in ((INT8_IN_PARTS.forward, 15360), (INT8_IN_PARTS.backward, 3072)):
        rows = torch.zeros(4096 + 512, width, dtype=torch.bfloat16, device=CUDA)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        multiply(rows, layer.weight, layer.scales)
        held.append(torch.cuda.max_memory_allocated() - before)
    assert 0.5 * counted < max(held) < 1.05 * counted


def test_8_bit_products_take_rows_of_any_layout(simulate):
    simulate()
    torch.manual_seed(0)
    layer = QuantisedLinear.of(EIGHT_BIT, torch.randn(48, 64).to(CUDA))
    wide = layer.weight * layer.scales
    x, gradient = (torch.randn(width, 70).to(CUDA).T for width in (64, 48))
    assert gap(INT8.forward(x, layer.weight, layer.scales), x @ wide.T) < 0.01
    assert gap(INT8.backward(gradient, layer.weight, layer.scales), gradient @ wide) < 0.01
    assert INT8_IN_PARTS.forward(x, layer.weight, layer.scales).equal(INT8.forward(x, layer.weight, layer.scales))


def failing_captures(monkeypatch, card, while_true):
    run_pass = Trainer.run_pass

    def on_a_small_card(trainer, batch, updates=False):
        if card.capture and while_true(batch):
            raise torch.OutOfMemoryError(FULL)
        return run_pass(trainer, batch, updates)

    monkeypatch.setattr(Trainer, "run_pass", on_a_small_card)


@pytest.mark.slow
@pytest.mark.parametrize("replays_before", [0, 4])
def test_a_capture_that_runs_out_is_planned_again(simulate, tmp_path, data, flux_folder, monkeypatch, replays_before):
    """At the start, or later, when graphs that made way for the samples are recorded again."""
    settings = PLAIN | {"steps": 6, "batch_size": 2, "base_8bit": False, "samples": True, "sample_steps": 1}
    card = simulate(gigabytes=2)
    eager = train_here(make_run(tmp_path / "eager", data, flux_folder, **settings))
    failing_captures(monkeypatch, card, lambda batch: card.replays >= replays_before and len(batch.latents) > 1)
    run = train_here(make_run(tmp_path / "run", data, flux_folder, cuda_graphs=True, sample_every=2, **settings))
    assert "passes of 1" in said(run)
    assert "without" not in said(run)
    assert card.replays >= 12
    assert dict(progress(run).losses) == pytest.approx(dict(progress(eager).losses), rel=0.01)


@pytest.mark.slow
def test_loading_plans_again_when_another_program_takes_the_card(simulate, tmp_path, data, monkeypatch):
    configs = blank_configs("flux", tiny=True)
    configs["transformer"] |= {"num_attention_heads": 1024 // configs["transformer"]["attention_head_dim"]}
    configs["transformer"] |= {"num_layers": 0, "num_single_layers": 6}
    write_blank_model(tmp_path / "model", "flux", configs, torch.bfloat16)
    card = simulate(hollow=True)
    load_denoiser = Model.load_denoiser

    def beside_a_game(model, device, *options):
        if device.type == "cuda":
            card.taken_by_others = card.total - 170 * MIB  # the weights alone are 180
        load_denoiser(model, device, *options)

    monkeypatch.setattr(Model, "load_denoiser", beside_a_game)
    run = train_here(make_run(tmp_path / "run", data, tmp_path / "model", steps=1, **PLAIN))
    assert "loads again" in said(run)
    assert "blocks wait in RAM" in said(run)
    assert run.has_result()


def test_captions_and_images_are_encoded_in_smaller_parts_when_the_card_runs_out(
    simulate, tmp_path, data, models, monkeypatch
):
    def at_most_two(function):
        def limited(owner, rows):
            if len(rows) > 2 and not rows.is_meta:
                raise torch.OutOfMemoryError(FULL)
            return function(owner, rows)

        return limited

    simulate()
    job = make_job(data, models["sd15"], device="cuda", autotune=False, steps=7, shuffle_tags=True)
    _, roomy = stepping(job)
    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path / "another cache"))
    for encoder in (Predictor, Vae):
        monkeypatch.setattr(encoder, "encode", at_most_two(encoder.encode))
    stepper, tight = stepping(job)
    assert not stepper.placement.checkpointed
    for first, second in zip(roomy, tight, strict=True):
        torch.testing.assert_close(first.batches[0].tensors(), second.batches[0].tensors(), atol=0.05, rtol=0.02)


@pytest.mark.slow
def test_graphs_make_way_for_a_validation_that_runs_out(simulate, tmp_path, data, flux_folder, monkeypatch):
    card = simulate()
    settings = PLAIN | {"steps": 4, "validation_images": 2, "save_every": 2, "cuda_graphs": True}
    roomy = train_here(make_run(tmp_path / "roomy", data, flux_folder, **settings))
    gc.collect()
    loss = Predictor.loss

    def beside_no_graphs(predictor, batch):
        if not torch.is_grad_enabled() and card.allocator._held_pools:
            raise torch.OutOfMemoryError(FULL)
        return loss(predictor, batch)

    monkeypatch.setattr(Predictor, "loss", beside_no_graphs)
    run = train_here(make_run(tmp_path / "run", data, flux_folder, **settings))
    assert progress(run).validation == progress(roomy).validation
    assert list(progress(run).validation) == [0, 2, 4]
    assert "ran out" not in said(run)


def test_training_leaves_a_margin_to_the_driver(simulate, data, flux_folder):
    card = simulate(hollow=True)
    card.taken_by_others = 1024 * MIB
    stepping(make_job(data, flux_folder, steps=1, **PLAIN))
    free, _ = torch.cuda.mem_get_info()
    torch.empty(free - 400 * MIB, dtype=torch.uint8, device=CUDA)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(free - 200 * MIB, dtype=torch.uint8, device=CUDA)


@pytest.mark.slow
@pytest.mark.parametrize("slowdown", [1.5, 8])
def test_the_user_is_told_once_when_steps_begin_to_crawl(simulate, tmp_path, data, flux_folder, monkeypatch, slowdown):
    card = simulate()
    finish = Trainer.finish

    def spilling(trainer, losses, number, **named):
        card.slowdown = slowdown
        return finish(trainer, losses, number, **named)

    monkeypatch.setattr(Trainer, "finish", spilling)
    run = train_here(make_run(tmp_path / "run", data, flux_folder, steps=32, cuda_graphs=True, **PLAIN))
    assert len(re.findall(r"Steps take \d+ times as long .* VRAM", said(run))) == (1 if slowdown == 8 else 0)


@pytest.mark.slow
def test_training_goes_on_when_swapped_blocks_took_all_pinned_memory(simulate, tmp_path, data, flux_folder):
    simulate().pinnable = swapping._SLAB_BYTES
    assert train_here(make_run(tmp_path / "run", data, flux_folder, blocks_to_swap=3, **PLAIN)).has_result()


@pytest.mark.parametrize(
    ("total", "free", "words"), [(2, 1, "has only 2 GB of RAM"), (64, 1, "GB of RAM are free"), (64, 32, None)]
)
def test_training_compares_its_ram_with_the_computers(tmp_path, data, models, monkeypatch, total, free, words):
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1 << 40)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=total << 30, available=free << 30))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=1 << 30))
    notes = said(train_here(make_run(tmp_path / "run", data, models["sd15"], steps=1)))
    assert words in notes if words else "be killed" not in notes


@pytest.mark.slow
@pytest.mark.parametrize("family", ["anima", "flux"])
def test_an_rtx_20_trains_in_fp16_what_fp32_trains(simulate, tmp_path, data, family):
    model = write_overflowing_model(tmp_path, family)
    settings = PLAIN | {"steps": 4, "samples": True, "sample_steps": 1}
    exact = train_here(make_run(tmp_path / "exact", data, model, **settings | {"device": "cpu"}))
    simulate(capability=(7, 5))
    run = train_here(make_run(tmp_path / "run", data, model, cuda_graphs=True, **settings))
    assert "in fp16" in said(run)
    assert "Replaying" in said(run)
    assert dict(progress(run).losses) == pytest.approx(dict(progress(exact).losses), rel=0.01)


def test_an_rtx_20_is_refused_for_z_image_before_any_image_is_encoded(simulate, tmp_path, data):
    write_blank_model(tmp_path / "model", "z_image", blank_configs("z_image", tiny=True))
    run = make_run(tmp_path / "run", data, tmp_path / "model", **PLAIN)
    simulate(capability=(7, 5))
    for start in (lambda: train_here(run), lambda: estimate(Mock(), str(run.folder), None)):
        with pytest.raises(TagloomError, match="precision fp32"):
            start()
    assert not list((tmp_path / "cache").glob("latents/*/*"))


def wrapped(cause):
    error = RuntimeError("Failed to import diffusers.models because of the following error:\n…")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("[enforce fail at alloc_cpu.cpp:121] data. DefaultCPUAllocator: not enough memory: you tried to"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes. Error code 12"),
        OSError("The paging file is too small for this operation to complete. (os error 1455)"),
        OSError("[WinError 1455] Die Auslagerungsdatei ist zu klein, um diesen Vorgang durchzuführen."),
        wrapped(ImportError("DLL load failed while importing _C: The paging file is too small for this operation")),
        MemoryError(),
    ],
    ids=range(6),
)
def test_a_lack_of_ram_is_named_and_moves_nothing_more_into_ram(tmp_path, data, models, monkeypatch, error):
    run = make_run(tmp_path / "run", data, models["sd15"], steps=1)
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 1 << 40)
    monkeypatch.setattr(Trainer, "run_pass", Mock(side_effect=error))
    assert re.search("ran out of RAM.*paging file", explain(error, run))
    if type(error) is MemoryError:
        with pytest.raises(MemoryError):
            train_here(run)
        assert Trainer.run_pass.call_count == 1


@pytest.mark.slow
def test_the_report_of_an_8_bit_dora_prefetches_its_swapped_blocks(simulate, tmp_path, flux_folder):
    files = {"0.png": (128, 128), "0.txt": "a, b, c", "1.png": (192, 96), "1.txt": "a, d"}
    settings = {"device": "cuda", "resolution": 128, "steps": 1, "samples": True, "sample_steps": 1}
    card = simulate()
    data = write(tmp_path / "data", files)
    run = make_run(tmp_path / "run", data, flux_folder, dora=True, base_8bit=True, blocks_to_swap=3, **settings)
    train_here(run)
    streams_before = len(card.streams)
    measuring.measure(Mock(), str(run.folder), 60)
    assert list(run.folder.glob("report/*.png"))
    assert any(stream.seen[stream] for stream in card.streams[streams_before:])
