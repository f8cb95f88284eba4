import pytest
import torch
from kit import make_job, make_run, ready, train_here, trained_weights

from tagloom.engine.demo.dataset import FAMILIES

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_steps_never_wait_and_agree_with_the_cpu(data, models, family, mode, precision):
    settings = {"mode": mode, "train_text_encoder": True, "steps": 4, "batch_size": 2}
    exact, planned = ready(make_job(data, models[family], **settings))
    fast, _ = ready(make_job(data, models[family], device="cuda", precision=precision, **settings))
    on_card = [batch.to(fast.hardware.device) for batch in planned]
    losses = [fast.step(on_card[0], 1)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [fast.step(batch, number) for number, batch in enumerate(on_card[1:], 2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = [exact.step(batch, number).item() for number, batch in enumerate(planned, 1)]
    assert torch.stack(losses).tolist() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_run_stops_and_resumes_on_the_card(tmp_path, data, models, precision):
    settings = {"device": "auto", "precision": precision, "steps": 24}
    whole = train_here(make_run(tmp_path / "whole", data, models["sdxl"], **settings))
    broken = train_here(train_here(make_run(tmp_path / "broken", data, models["sdxl"], **settings), stop_after=13))
    assert torch.cuda.get_device_name() in whole.events.read_text()
    first, second = (
        torch.cat([weight.flatten() for weight in trained_weights(run).values()]) for run in (whole, broken)
    )
    assert (first - second).abs().mean() < 1e-4
