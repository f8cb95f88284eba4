"""What makes steps fast or small must not change them. The parts that need a GPU are in test_cuda.py."""

import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from kit import (
    ROOT,
    SD_FAMILIES,
    gap,
    loaded,
    make_job,
    ready,
    same_tensors,
    stepping,
    tokens,
)
from kit import caption as written
from peft import LoraConfig, inject_adapter_in_model

from tagloom.engine.training.data.batches import steps
from tagloom.engine.training.data.latents import LatentCache
from tagloom.engine.training.machine.hardware import Hardware
from tagloom.engine.training.machine.team import Team
from tagloom.engine.training.stepper import GraphRequest
from tagloom.engine.training.tuning.graphs import pass_shapes
from tagloom.engine.training.tuning.record import TuningRecord

EVERY_EXTRA = {"network_dropout": 0.2, "rank_dropout": 0.2, "input_perturbation": 0.1, "max_weight_norm": 0.001}


class Recorder:
    """Runs the work again in place of replaying it. Like a graph, that sees only the memory that it was given."""

    session = nullcontext

    def __init__(self, fault=None):
        self.fault = fault
        self.replays = self.recordings = 0

    def record(self, work, pool_bytes):
        self.recordings += 1
        if self.fault == "capture":
            work()
            raise RuntimeError("operation not permitted when stream is capturing\nmore")
        return partial(self.replay, work)

    def replay(self, work):
        self.replays += 1
        return self.fault(work) if self.fault else work()


def trained(job, recorder=None, before=0):
    """With the graphs' memory given up before the last step."""
    stepper, planned = stepping(job)
    stepper.placement = replace(stepper.placement, graphs=bool(recorder))
    failure = ""
    losses = []
    for done, step in enumerate(planned):
        if recorder and done == before:
            recorder.trainer = stepper.trainer
            shapes = partial(pass_shapes, job, stepper.trainer.predictor.model, step.batches[0], Team(), done)
            failure = stepper.replay(GraphRequest(step.batches[0], shapes, recorder, TuningRecord()), done + 1).failure
            recorder.replays = recorder.recordings = 0
        if step is planned[-1]:
            stepper.make_room()
        losses.append(stepper.step(step.batches, done + 1).item())
    return (losses, stepper.trainer.adapter.leaves[0].tolist()), failure


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"accumulation": 2}, {"optimizer": "adafactor", "max_tokens": 150}, EVERY_EXTRA], ids=str
)
@pytest.mark.slow
def test_replays_train_exactly_what_eager_steps_train(data, models, options, before):
    job = make_job(data, models["sdxl"], steps=7, batch_size=3, cuda_graphs=True, device="auto", **options)
    assert trained(job, recorder := Recorder(), before) == trained(job)
    assert recorder.replays == (7 - before) * job.settings.accumulation
    assert recorder.recordings


@pytest.mark.parametrize(
    ("fault", "words"), [("capture", "not permitted"), ("rate", "other weights"), ("inputs", "other loss")]
)
def test_a_faulty_graph_is_noticed_and_leaves_no_trace(data, models, fault, words):
    def baked_rate(work):
        recorder.trainer.updater.begin(0)
        return work()

    def stale_inputs(_):
        return recorder.trainer.run_pass(ready(job)[1][0].map(torch.zeros_like))

    job = make_job(data, models["sd15"], steps=4)
    recorder = Recorder({"rate": baked_rate, "inputs": stale_inputs}.get(fault, fault))
    result, failure = trained(job, recorder, before=1)
    assert words in failure
    assert result == trained(job)[0]


@pytest.mark.parametrize("family", SD_FAMILIES)
def test_text_encoded_a_window_ahead_equals_live_encoding(data, models, family, monkeypatch):
    monkeypatch.setattr(Hardware, "text_window", lambda *_: 16)
    job = make_job(data, models[family], steps=12, batch_size=3, accumulation=2, shuffle_tags=True, max_tokens=150)
    (trainer, _), sizes = ready(job), []

    encode, trainer.predictor.encode = (
        trainer.predictor.encode,
        lambda ids: sizes.append(ids.shape[:2].numel()) or encode(ids),
    )
    planned = steps(job, LatentCache(job, trainer.predictor.model), 0, trainer.predictor, True)
    batches = [batch for step in planned for batch in step.batches]
    for batch in batches:
        torch.testing.assert_close(batch.text, encode(batch.tokens))
    assert 16 <= min(sizes[:-1]) <= max(sizes) < 16 + 12
    assert len({tuple(row.flatten().tolist()) for batch in batches for row in batch.tokens}) > 24  # anew each epoch


def test_a_streamed_encoder_is_on_the_device_only_while_it_computes(models):
    model = loaded(models["sdxl"])
    for encoder in model.text_encoders.values():
        Hardware(torch.device("meta"), "fp32").stream(encoder)
    before = {name: weight.clone() for name, weight in encoder.named_parameters()}
    assert all(tensor.is_meta for tensor in model.encode_text(tokens(written("a cat")).to("meta")).values())
    assert same_tensors(dict(encoder.named_parameters()), before)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch has no bf16 training on a CPU")
@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_bf16_gradients_are_as_near_to_fp32_as_pefts_under_autocast(data, models, family):
    exact, planned = ready(make_job(data, models[family], steps=6, batch_size=2))
    lean, _ = ready(make_job(data, models[family], precision="bf16"))
    plain = loaded(models[family], torch.bfloat16)
    paths = {name: path for name, (_, path) in plain.lora_targets(False).items()}
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=4, target_modules=list(paths.values())), plain.denoiser)
    lean.adapter.leaves[0].data.copy_(exact.adapter.leaves[0].data.normal_(0, 0.05, generator=torch.manual_seed(0)))
    theirs = []
    for name, weight in exact.adapter.parameters.items():
        layer = plain.denoiser.get_submodule(paths[name.partition(".")[0]])
        theirs.append((layer.lora_A if "down.weight" in name else layer.lora_B)["default"].weight)
        theirs[-1].data = weight.detach().clone()
    errors = torch.zeros(2)
    for batch in planned:
        gradients = []
        for trainer in (exact, lean):
            with trainer.adapter.bound():
                gradients += torch.autograd.grad(trainer.predictor.loss(batch), trainer.adapter.leaves)
        noisy, time, target, *_ = exact.predictor.objective.add_noise(
            batch.latents, batch.noise, batch.timestep_quantiles
        )
        with torch.autocast("cpu", torch.bfloat16):
            prediction = plain.predict(noisy.bfloat16(), time, plain.encode_text(batch.tokens) | batch.conditions)
        found = torch.autograd.grad((prediction.float() - target).square().mean(), theirs)
        gradients.append(torch.cat([gradient.flatten() for gradient in found]))
        errors += torch.tensor([gap(other, gradients[0]) for other in gradients[1:]]) / 6
    assert errors[0] < min(1.05 * errors[1], 0.05)


def test_images_encoded_in_batches_equal_those_encoded_alone(tmp_path, data, models, monkeypatch):
    job = make_job(data, models["sd15"], steps=12, flip_p=0.5)
    alone = [batch.latents for batch in ready(job)[1]]
    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(Hardware, "free_bytes", lambda _: 100_000_000)  # room for three
    torch.testing.assert_close([batch.latents for batch in ready(job)[1]], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch cannot count attention on meta tensors")
@pytest.mark.slow
def test_a_real_size_pass_has_at_most_half_of_pefts_operators():
    lines = subprocess.check_output([sys.executable, ROOT / "bench" / "run.py", "ops", "--json"]).splitlines()
    assert [json.loads(line)["ratio"] >= 2 for line in lines] == [True] * 4
