"""What makes steps fast or small must not change them. The parts that need a GPU are in test_cuda.py."""

import json
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from kit import ROOT, gap, loaded, make_job, make_run, ready, same_tensors, tokens, train_here, trained_weights
from kit import caption as written
from peft import LoraConfig, inject_adapter_in_model
from torch.multiprocessing.reductions import StorageWeakRef

from tagloom.engine.demo.dataset import FAMILIES
from tagloom.engine.training.batches import steps
from tagloom.engine.training.graphs import adopt_graphs
from tagloom.engine.training.hardware import Hardware
from tagloom.engine.training.latents import LatentCache
from tagloom.engine.training.memory import checkpoint_block, count_activations, plan_memory
from tagloom.engine.training.tuning import pass_shapes


class Recorder:
    """Runs the work again in place of replaying it. Like a graph, that sees only the memory that it was given."""

    session = nullcontext

    def __init__(self, fault=None):
        self.fault, self.replays = fault, 0

    def record(self, work):
        if self.fault == "capture":
            work()
            raise RuntimeError("operation not permitted when stream is capturing\nmore")
        return partial(self.replay, work)

    def replay(self, work):
        self.replays += 1
        return self.fault(work) if self.fault else work()


def trained(job, recorder=None, before=0):
    trainer, _ = ready(job)
    planned, failure = list(steps(job, LatentCache(job, trainer.model), 0, trainer, True)), None
    losses = []
    for done, step in enumerate(planned):
        if recorder and done == before:
            recorder.trainer = trainer
            failure = adopt_graphs(trainer, step.batches[0], pass_shapes(trainer, job, done), done + 1, recorder)
        losses.append(trainer.step(step.batches, done + 1).item())
    return (losses, trainer.adapter.leaves[0].tolist()), failure


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("options", [{}, {"accumulation": 2}, {"optimizer": "adafactor", "max_tokens": 150}], ids=str)
def test_replays_train_exactly_what_eager_steps_train(data, models, options, before):
    job = make_job(data, models["sdxl"], steps=7, batch_size=3, **options)
    assert trained(job, recorder := Recorder(), before) == trained(job)
    assert recorder.replays == len(recorder.trainer.replays) + (7 - before) * job.settings.accumulation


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
    assert not recorder.trainer.replays
    assert result == trained(job)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_text_encoded_a_window_ahead_equals_live_encoding(data, models, family, monkeypatch):
    monkeypatch.setattr(Hardware, "text_window", lambda *_: 16)
    job = make_job(data, models[family], steps=12, batch_size=3, accumulation=2, shuffle_tags=True, max_tokens=150)
    (trainer, _), sizes = ready(job), []

    encode, trainer.encode = trainer.encode, lambda ids: sizes.append(ids.shape[:2].numel()) or encode(ids)
    planned = steps(job, LatentCache(job, trainer.model), 0, trainer, True)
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
        loss = trainer.loss(batch)
    assert loss.requires_grad
    return sum(size for storage, size in made.items() if not storage.expired())


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch keeps the attention matrix on a CPU")
@pytest.mark.parametrize("mode", ["lora", "full"])
def test_counted_activations_are_those_that_a_pass_holds(data, models, mode):
    trainer, (batch, *_) = ready(make_job(data, models["sdxl"], mode=mode))
    counted, large = count_activations(trainer, batch, 48 * 64), batch.stand_in((1, 48, 64))
    assert counted.outside + counted.kept.sum() == pytest.approx(held_bytes(trainer, large), rel=0.03)
    for block in trainer.model.blocks():
        checkpoint_block(block)
    assert counted.outside + counted.inputs.sum() == pytest.approx(held_bytes(trainer, large), rel=0.1)


def test_memory_is_saved_first_by_splitting_and_then_block_by_block(data, models):
    trainer, (batch, *_) = ready(make_job(data, models["sdxl"], batch_size=4))
    counted, blocks = count_activations(trainer, batch, 128**2), len(trainer.model.blocks())
    plans = [plan_memory(trainer, counted, 1 << 40)]
    while len(plans[-1].checkpointed) < blocks:
        plans.append(plan_memory(trainer, counted, plans[-1].needed - 1))
        assert plans[-1].needed < plans[-2].needed or len(plans[-1].checkpointed) == blocks
    assert [(plan.images, len(plan.checkpointed)) for plan in plans[:4]] == [(4, 0), (3, 0), (2, 0), (1, 0)]
    assert {plan.images for plan in plans[4:]} == {1}
    assert len(plans) > 8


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


@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs torch 2.5")
def test_blocks_compile_whole_and_give_the_same_weights(tmp_path, data, models, monkeypatch):
    eager, graphs = train_here(make_run(tmp_path / "a", data, models["sd15"], steps=2, seed=1)), []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731 - no C++ compiler is needed
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    compiled = train_here(make_run(tmp_path / "b", data, models["sd15"], steps=2, seed=1, compile=True))
    assert graphs
    torch.testing.assert_close(trained_weights(compiled), trained_weights(eager))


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
                gradients += torch.autograd.grad(trainer.loss(batch), trainer.adapter.leaves)
        noisy, time, target, _ = exact.objective.pose(batch.latents, batch.noise, batch.levels)
        with torch.autocast("cpu", torch.bfloat16):
            prediction = plain.predict(noisy.bfloat16(), time, plain.encode_text(batch.tokens), batch.geometry)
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
