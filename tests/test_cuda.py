"""What only CUDA reaches: on the machine's GPU, or else on the simulated card."""

from contextlib import nullcontext
from itertools import cycle, islice, product
from unittest.mock import Mock

import pytest
import torch
from kit import (
    IMAGE,
    SD_FAMILIES,
    blank_configs,
    make_job,
    make_run,
    ready_to_step,
    stepping,
    train_here,
    trained_weights,
    write,
    write_blank_model,
)

from tagloom.engine.runs.account import Account
from tagloom.engine.training.batch import Shape
from tagloom.engine.training.doctor import diagnose
from tagloom.engine.training.machine.meta import fused_kernels
from tagloom.engine.training.placement.footprint import Workload, count_footprint
from tagloom.engine.training.placement.placement import Placement
from tagloom.engine.training.stepper import GraphRequest
from tagloom.engine.training.tuning.record import TuningRecord
from tagloom.engine.training.tuning.recorder import CudaRecorder

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.usefixtures("any_card")]
TRANSFORMERS = ["flux", "anima", "z_image", "flux2", "krea2"]


def combined(families, options):
    """Every pair on a real card. The simulated one is slow, so it gets each family and each option once."""
    if torch.cuda.is_available():
        return list(product(families, options))
    return list(islice(zip(cycle(families), cycle(options), strict=True), max(len(families), len(options))))


@pytest.fixture(scope="module")
def shallow_sdxl(tmp_path_factory):
    """A simulated step takes as long as it has layers."""
    configs = blank_configs("sdxl", tiny=True)
    configs["unet"]["transformer_layers_per_block"] = [1, 1]
    write_blank_model(folder := tmp_path_factory.mktemp("shallow"), "sdxl", configs)
    return folder


@pytest.fixture
def steps(any_card):
    """A simulated step takes a hundred times as long."""
    return 4 if any_card else 12


@pytest.fixture
def few_images(tmp_path):
    """Batches of three have two shapes."""
    files = {f"{number}.png": IMAGE if number < 3 else (96, 48) for number in range(4)}
    return write(tmp_path / "few", files | {f"{number}.txt": f"tram, line {number}, fog" for number in range(4)})


def distance(first, second):
    first, second = (torch.cat([w.flatten().float() for w in trained_weights(run).values()]) for run in (first, second))
    return (first - second).abs().mean()


@pytest.mark.parametrize(
    ("family", "mode", "precision"),
    [
        (family, *way)
        for family, way in combined(SD_FAMILIES, list(product(["lora", "full"], ["fp32", "bf16", "fp16"])))
    ],
)
def test_steps_never_wait_and_agree_with_the_cpu(data, models, family, mode, precision):
    settings = {"mode": mode, "train_text_encoder": True, "steps": 4, "batch_size": 2}
    exact, planned = ready_to_step(make_job(data, models[family], **settings))
    fast, _ = ready_to_step(make_job(data, models[family], device="cuda", precision=precision, **settings))
    on_card = [batch.to(fast.trainer.predictor.hardware.device) for batch in planned]
    losses = [fast.step(on_card[:1], 1)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [fast.step([batch], number) for number, batch in enumerate(on_card[1:], 2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = [exact.step([batch], number).item() for number, batch in enumerate(planned, 1)]
    assert torch.stack(losses).tolist() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16"},
        {"accumulation": 2, "optimizer": "adafactor", "max_tokens": 150},
        {"train_text_encoder": True, "gradient_checkpointing": True, "dora": True, "conv_rank": 2},
        {"network_dropout": 0.1, "rank_dropout": 0.1, "input_perturbation": 0.1, "max_weight_norm": 0.01},
        {"mode": "lokr", "conv_rank": 2, "train_norms": True, "module_dropout": 0.1},
        {"mode": "loha", "conv_rank": 2},
        {"schedule": "cosine", "ema_decay": 0.9, "validation_images": 1, "samples": True, "sample_every": 5},
    ],
    ids=str,
)
def test_graphs_are_replayed_and_train_what_eager_steps_train(tmp_path, few_images, shallow_sdxl, steps, options):
    settings = {"device": "cuda", "autotune": False, "steps": steps + 2, "batch_size": 3} | options
    eager = train_here(make_run(tmp_path / "eager", few_images, shallow_sdxl, cuda_graphs=False, **settings))
    graphed = train_here(
        train_here(make_run(tmp_path / "graphed", few_images, shallow_sdxl, cuda_graphs=True, **settings), stop_after=3)
    )
    assert graphed.events.read_text().count("Replaying") == 2, graphed.events.read_text()
    first, second = ([loss for _, loss in Account.read(run).progress.losses] for run in (eager, graphed))
    assert first == pytest.approx(second, rel=0.03)
    assert distance(eager, graphed) < 3e-4


def test_captions_of_one_to_three_chunks_replay_as_they_train_eagerly(tmp_path, models):
    files = {}
    for number, count in enumerate((3, 25, 45, 3)):
        files[f"{number}.png"] = IMAGE
        files[f"{number}.txt"] = ", ".join(f"tag {tag}" for tag in range(count))
    data = write(tmp_path / "data", files)
    settings = {"device": "cuda", "steps": 12, "shuffle_tags": True}
    eager = train_here(make_run(tmp_path / "eager", data, models["sdxl"], cuda_graphs=False, **settings))
    graphed = train_here(make_run(tmp_path / "graphed", data, models["sdxl"], cuda_graphs=True, **settings))
    assert "Replaying" in graphed.events.read_text()
    assert distance(eager, graphed) < 3e-4


@pytest.mark.parametrize(
    ("family", "options"), combined(TRANSFORMERS, [{}, {"base_8bit": True}, {"mode": "full"}]), ids=str
)
def test_transformers_train_on_the_card_as_on_the_cpu(tmp_path, few_images, steps, family, options):
    write_blank_model(tmp_path / "model", family, blank_configs(family, tiny=True))
    settings = {"resolution": 128, "steps": steps, "samples": True, "sample_steps": 2} | options
    runs = [
        make_run(tmp_path / device, few_images, tmp_path / "model", device=device, **settings)
        for device in ("cpu", "cuda")
    ]
    exact, fast = (dict(Account.read(train_here(run)).progress.losses) for run in runs)
    assert fast == pytest.approx(exact, rel=0.05)
    assert ("Replaying" in runs[1].events.read_text()) == ("mode" not in options)


@pytest.mark.parametrize(
    ("family", "options"),
    combined([*TRANSFORMERS, "sdxl"], [{"blocks_to_swap": 1000}, {"int8_products": True}, {}]),
    ids=str,
)
def test_no_fast_way_fails_on_the_card(tmp_path, few_images, steps, family, options):
    write_blank_model(tmp_path / "model", family, blank_configs(family, tiny=True))
    settings = {"resolution": 128, "steps": steps, "device": "cuda"}
    plain = train_here(make_run(tmp_path / "plain", few_images, tmp_path / "model", autotune=False, **settings))
    fast = train_here(make_run(tmp_path / "fast", few_images, tmp_path / "model", compile=True, **settings | options))
    first, second = (Account.read(run).progress for run in (plain, fast))
    assert [note for note in second.notes if "without" in note] == []
    assert dict(second.losses) == pytest.approx(dict(first.losses), rel=0.05)


def test_the_doctor_finds_that_no_way_fails(any_card):
    lines = []
    if any_card:
        any_card.hollow = True  # its model has the real widths
    with fused_kernels() if any_card else nullcontext():
        diagnose(Mock(answer=lines.append))
    said = "\n".join(lines)
    assert "not used" not in said
    assert said.count("works") + said.count("attention: changes nothing") == 7, said


def test_training_goes_on_after_a_capture_that_fails(any_card, data, models):
    class Waiting(CudaRecorder):
        def record(self, work, pool_bytes):
            return super().record(lambda: work().item(), pool_bytes)

    job = make_job(data, models["sd15"], device="cuda", train_text_encoder=True)
    stepper, _ = stepping(job)
    plain, planned = ready_to_step(job)
    request = GraphRequest(planned[0], lambda _: [planned[0].shape], Waiting(), TuningRecord())
    assert "captur" in stepper.replay(request, 1).failure
    if any_card:
        any_card.faults.pop()
    for number, batch in enumerate(planned, 1):
        assert stepper.step([batch], number).item() == pytest.approx(plain.step([batch], number).item(), rel=0.01)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_counted_peak_covers_the_real_one(data, models, checkpointed):
    job = make_job(data, models["sdxl"], device="cuda")
    stepper, planned = stepping(job)
    trainer = stepper.trainer
    batch = planned[0].batches[0]
    assert all(
        weight.is_cpu for encoder in trainer.predictor.model.text_encoders.values() for weight in encoder.parameters()
    )
    counted = count_footprint(job.checkpoint, job.settings, Workload(1024, 1024), "bf16").activations
    blocks = trainer.predictor.model.blocks() if checkpointed else []
    stepper.follow(Placement(1, checkpointed=tuple(range(len(blocks)))))
    trainer.run_pass(large := batch.stand_in(Shape(1, 128, 128)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer.run_pass(large)
    assert 0.5 < (torch.cuda.max_memory_allocated() - before) / counted.peak(1, list(range(len(blocks)))) < 1.2


def test_a_fused_backward_run_stops_and_resumes_on_the_card(tmp_path, data, shallow_sdxl, steps):
    settings = {"device": "cuda", "steps": steps, "mode": "full", "preset": "full", "learning_rate": 1e-4}
    whole = train_here(make_run(tmp_path / "whole", data, shallow_sdxl, **settings))
    broken = train_here(train_here(make_run(tmp_path / "broken", data, shallow_sdxl, **settings), stop_after=2))
    assert torch.cuda.get_device_name() in whole.events.read_text()
    assert distance(whole, broken) < 2e-4
