import pytest
import torch
from kit import IMAGE, make_job, make_run, ready, train_here, trained_weights, write

from tagloom.engine.demo.dataset import FAMILIES
from tagloom.engine.runs.history import History
from tagloom.engine.training.graphs import CudaRecorder, adopt_graphs
from tagloom.engine.training.memory import checkpoint_block, count_activations

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


def distance(first, second):
    first, second = (torch.cat([w.flatten().float() for w in trained_weights(run).values()]) for run in (first, second))
    return (first - second).abs().mean()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_steps_never_wait_and_agree_with_the_cpu(data, models, family, mode, precision):
    settings = {"mode": mode, "train_text_encoder": True, "steps": 4, "batch_size": 2}
    exact, planned = ready(make_job(data, models[family], **settings))
    fast, _ = ready(make_job(data, models[family], device="cuda", precision=precision, **settings))
    on_card = [batch.to(fast.hardware.device) for batch in planned]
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
        {"schedule": "cosine", "ema_decay": 0.9, "validation_images": 1, "samples": True, "sample_every": 5},
    ],
    ids=str,
)
def test_graphs_are_replayed_and_train_what_eager_steps_train(tmp_path, data, models, options):
    settings = {"device": "cuda", "steps": 24, "batch_size": 3} | options
    eager = train_here(make_run(tmp_path / "eager", data, models["sdxl"], cuda_graphs=False, **settings))
    graphed = train_here(train_here(make_run(tmp_path / "graphed", data, models["sdxl"], **settings), stop_after=13))
    assert graphed.events.read_text().count("Replaying") == 2, graphed.events.read_text()
    first, second = ([loss for _, loss in History.read(run).progress.losses] for run in (eager, graphed))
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
    graphed = train_here(make_run(tmp_path / "graphed", data, models["sdxl"], **settings))
    assert "Replaying" in graphed.events.read_text()
    assert distance(eager, graphed) < 3e-4


def test_training_goes_on_after_a_capture_that_fails(data, models):
    class Waiting(CudaRecorder):
        def record(self, work):
            return super().record(lambda: work().item())

    job = make_job(data, models["sd15"], device="cuda", train_text_encoder=True)
    (failed, planned), (plain, _) = ready(job), ready(job)
    assert adopt_graphs(failed, planned[0], [planned[0].shape], 1, Waiting())
    for number, batch in enumerate(planned, 1):
        assert failed.step([batch], number).item() == pytest.approx(plain.step([batch], number).item(), rel=0.01)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_counted_peak_covers_the_real_one(data, models, checkpointed):
    trainer, (batch, *_) = ready(make_job(data, models["sdxl"], device="cuda"))
    assert all(weight.is_cpu for encoder in trainer.model.text_encoders.values() for weight in encoder.parameters())
    counted, blocks = count_activations(trainer, batch, 128**2), trainer.model.blocks() * checkpointed
    for block in blocks:
        checkpoint_block(block)
    trainer.run_pass(large := batch.stand_in((1, 128, 128)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer.run_pass(large)
    assert 0.5 < (torch.cuda.max_memory_allocated() - before) / counted.peak(1, list(range(len(blocks)))) < 1.2


def test_a_fused_backward_run_stops_and_resumes_on_the_card(tmp_path, data, models):
    settings = {"device": "cuda", "steps": 12, "mode": "full", "preset": "full", "learning_rate": 1e-4}
    whole = train_here(make_run(tmp_path / "whole", data, models["sdxl"], **settings))
    broken = train_here(train_here(make_run(tmp_path / "broken", data, models["sdxl"], **settings), stop_after=5))
    assert torch.cuda.get_device_name() in whole.events.read_text()
    assert distance(whole, broken) < 2e-4
