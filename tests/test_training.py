import json
import shutil
from dataclasses import replace

import pytest
import torch
from diffusers import DDPMScheduler
from kit import (
    SD_FAMILIES,
    loss_of,
    make_job,
    make_run,
    ready,
    ready_to_step,
    same_tensors,
    train_here,
    trained_weights,
    write,
)
from PIL import Image
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.sd.model import StableDiffusion
from tagloom.engine.families.sd.variants import SCHEDULE
from tagloom.engine.jobs.events import EventReader
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.data.latents import LatentCache, View
from tagloom.engine.training.machine import hardware
from tagloom.engine.training.objectives import make_objective
from tagloom.engine.training.predictor import Predictor

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("prediction", "zero_snr"), [("epsilon", False), ("v_prediction", False), ("v_prediction", True)]
)
def test_objectives_equal_diffusers(prediction, zero_snr):
    schedule = SCHEDULE | {"prediction_type": prediction, "rescale_betas_zero_snr": zero_snr}
    latents, noise = torch.randn(2, 4, 4, 3, 3)
    noisy, time, target, *_ = make_objective(schedule, TrainSettings(), CPU).add_noise(
        latents, noise, torch.tensor([0, 0.2505, 0.9995, 1])
    )
    assert time.tolist() == [0, 250, 999, 999]
    scheduler = DDPMScheduler(**schedule)
    torch.testing.assert_close(noisy, scheduler.add_noise(latents, noise, time))
    torch.testing.assert_close(
        target, noise if prediction == "epsilon" else scheduler.get_velocity(latents, noise, time)
    )
    assert noisy[-1].equal(noise[-1]) == zero_snr


def test_full_steps_equal_a_plain_diffusers_loop(data, models):
    from diffusers import UNet2DConditionModel

    job = make_job(data, models["sd15"], mode="full", steps=4, batch_size=3, warmup_steps=2, learning_rate=1e-4)
    stepper, planned = ready_to_step(job)
    trainer = stepper.trainer
    unet, scheduler = UNet2DConditionModel.from_pretrained(models["sd15"] / "unet"), DDPMScheduler(**SCHEDULE)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-4, weight_decay=0.01)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 0.5, total_iters=1)
    for number, batch in enumerate(planned, 1):
        time, text = (
            (batch.timestep_quantiles * 1000).long(),
            trainer.predictor.model.encode_text(batch.tokens)["states"],
        )
        loss = (
            (unet(scheduler.add_noise(batch.latents, batch.noise, time), time, text).sample - batch.noise)
            .square()
            .mean()
        )
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(unet.parameters(), 1) > 1
        optimizer.step(), warmup.step(), optimizer.zero_grad()
        torch.testing.assert_close(stepper.step([batch], number), loss.detach())
    # Adam turns rounding noise in a gradient of zero into a whole step, so compare on average.
    gaps = [(a - b).abs().flatten() for a, b in zip(trainer.adapter.leaves, unet.parameters(), strict=True)]
    assert torch.cat(gaps).mean() < 1e-6


def test_batches_hold_keyed_noise_and_each_images_own_geometry(tmp_path, models):
    write(tmp_path, {"a.png": (300, 200), "multiply.txt": "64"})
    single, grouped = (
        ready(make_job(tmp_path, models["sdxl"], steps=None, epochs=1, batch_size=n))[1] for n in (1, 64)
    )
    (batch,) = grouped
    assert batch.conditions["geometry"][0].tolist() == [200, 300, 3, 0, 48, 80]
    assert {one.noise.sum().item() for one in single} == {noise.sum().item() for noise in batch.noise}
    assert (batch.noise.mean().item(), batch.noise.std().item()) == pytest.approx((0, 1), abs=0.03)
    assert torch.histc(batch.timestep_quantiles, 4, 0, 1).min() > 7


@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("family", SD_FAMILIES)
@pytest.mark.slow
def test_the_loss_falls(data, models, family, mode):
    stepper, planned = ready_to_step(
        make_job(data, models[family], mode=mode, steps=24, batch_size=4, warmup_steps=0, train_text_encoder=True)
    )
    trainer = stepper.trainer
    before = sum(loss_of(trainer, batch) for batch in planned[:4])
    for number, batch in enumerate(planned[4:], 1):
        stepper.step([batch], number)
    assert sum(loss_of(trainer, batch) for batch in planned[:4]) < before
    assert all(optimizer.state[weight]["exp_avg"].any() for optimizer, weight in trainer.updater.owners.values())


@pytest.mark.parametrize("family", SD_FAMILIES)
def test_a_step_reads_nothing_back_from_the_device(data, models, family):
    class Operators(TorchDispatchMode):
        names = frozenset()

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.names |= {operator.overloadpacket.__name__}
            return operator(*args, **kwargs or {})

    stepper, planned = ready_to_step(make_job(data, models[family], train_text_encoder=True, max_tokens=150))
    trainer = stepper.trainer
    stepper.step(planned[:1], 1)
    with Operators() as seen:
        # Old torch fuses the optimizer on CUDA alone. Unfused, it reads step counters that live on the host.
        trainer.run_pass(planned[1], updates=trainer.predictor.hardware.fuses_optimizer)
    assert "addmm_" in seen.names
    assert any("scaled_dot_product" in name for name in seen.names)
    assert not seen.names & {"_local_scalar_dense", "nonzero", "is_nonzero", "equal", "randn", "normal_", "lift_fresh"}


@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_keeps_fp32_weights_and_nearly_the_same_loss(data, models, mode, precision):
    if torch.__version__ < "2.4":
        pytest.skip("this torch has no half-precision training on a CPU")
    exact, planned = ready_to_step(make_job(data, models["sdxl"], mode=mode))
    half, _ = ready_to_step(make_job(data, models["sdxl"], mode=mode, precision=precision))
    assert half.trainer.updater.scaler.is_enabled() == (precision == "fp16")
    assert {parameter.dtype for parameter in half.trainer.adapter.parameters.values()} == {torch.float32}
    assert next(half.trainer.predictor.model.text_encoders["text_encoder"].parameters()).element_size() == 2
    for number, batch in enumerate(planned, 1):
        assert half.step([batch], number).item() == pytest.approx(exact.step([batch], number).item(), rel=0.05)


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_stopping_and_resuming_gives_the_weights_of_an_unbroken_run(tmp_path, data, models, mode):
    settings = {"mode": mode, "steps": 10, "batch_size": 3, "shuffle_tags": True, "log_captions": True}
    whole = train_here(make_run(tmp_path / "whole", data, models["sd15"], **settings))
    broken = train_here(make_run(tmp_path / "broken", data, models["sd15"], **settings), stop_after=5)
    assert (broken.latest_state().step, broken.result.exists(), broken.save_at(5).exists()) == (5, False, True)
    with broken.caption_log.open("a") as log, broken.events.open("a") as events:  # as a kill leaves them
        log.write('{"image": "trained after the save"}\n{"ima')
        events.write('{"event": "prog')
    train_here(broken)
    assert same_tensors(trained_weights(whole), trained_weights(broken))
    assert same_tensors(load_file(whole.result), load_file(broken.result))
    assert whole.caption_log.read_bytes() == broken.caption_log.read_bytes()
    assert EventReader(whole.events).read().losses == EventReader(broken.events).read().losses


def test_a_chain_equals_one_run_and_leaves_its_first_link_alone(tmp_path, data, models):
    whole = train_here(make_run(tmp_path / "whole", data, models["sd15"], steps=15))
    first = train_here(make_run(tmp_path / "first", data, models["sd15"], steps=7))
    before = {path: path.read_bytes() for path in first.folder.rglob("*.*")}
    second = train_here(make_run(tmp_path / "second", data, models["sd15"], steps=8, start=first.latest_state()))
    assert same_tensors(trained_weights(whole), trained_weights(second))
    assert before == {path: path.read_bytes() for path in first.folder.rglob("*.*")}
    with pytest.raises(TagloomError, match="rank 4"):
        make_job(data, models["sd15"], rank=8, start=first.latest_state())


def test_checkpointing_and_a_cold_cache_change_nothing(tmp_path, data, models, monkeypatch):
    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path / "cache"))
    cold = train_here(make_run(tmp_path / "cold", data, models["sdxl"]))
    monkeypatch.setattr(StableDiffusion, "load_autoencoder", None)  # nothing needs the VAE now
    warm = train_here(make_run(tmp_path / "warm", data, models["sdxl"], gradient_checkpointing=True))
    assert "checkpointing is on" in warm.events.read_text()
    assert same_tensors(trained_weights(cold), trained_weights(warm))


def test_saves_are_kept_and_old_states_pruned(tmp_path, data, models):
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], steps=7, save_every=2))
    assert [state.step for state in run.states()] == [6, 7]
    assert sorted(run.folder.glob("saves/*")) == [run.save_at(step) for step in (2, 4, 6)]


def test_a_run_keeps_its_captions_and_notices_other_changes(tmp_path, models):
    data = write(tmp_path / "data", {"a.png": (70, 71), "a.txt": "as it was"})
    model = shutil.copytree(models["sd15"], tmp_path / "model")
    runs = [
        make_run(tmp_path / name, data, model, log_captions=True, resolution=64 + 8 * n) for n, name in enumerate("abc")
    ]
    write(data, {"a.txt": "edited"})
    assert json.loads(train_here(runs[0]).caption_log.read_text().splitlines()[0])["caption"] == "as it was"
    write(data, {"a.png": (71, 70)})
    with pytest.raises(TagloomError, match=r"a\.png: changed"):
        train_here(runs[1])
    shutil.copytree(models["sd2"] / "unet", model / "unet", dirs_exist_ok=True)
    with pytest.raises(TagloomError, match="base model changed"):
        train_here(runs[2])


def test_a_diverging_run_saves_nothing_broken(tmp_path, data, models, monkeypatch):
    loss = Predictor.loss
    monkeypatch.setattr(Predictor, "loss", lambda self, batch: loss(self, batch) * float("inf"))
    run = make_run(tmp_path / "run", data, models["sd15"], save_every=1)
    with pytest.raises(TagloomError, match="learning_rate"):
        train_here(run)
    assert not list(run.folder.rglob("*.safetensors"))


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 6), "bf16")])
def test_cuda_is_preferred_and_gets_bf16_only_where_it_is_native(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert hardware.choose_hardware(TrainSettings()) == hardware.Hardware(torch.device("cuda"), precision)


def test_flips_loss_scales_and_batch_ids_reach_the_step(tmp_path, models):
    write(tmp_path, {"x/a.png": (64, 64), "x/a.yaml": "flip_p: 0.25\nmultiply: 200\nbatch_id: x"})
    Image.open(tmp_path / "x" / "a.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "mirror.png")
    write(tmp_path, {"loss_scale.txt": "0,5"})
    job = make_job(tmp_path, models["sd15"], steps=None, epochs=1, batch_size=256)
    trainer, planned = ready(job)
    one, many = sorted(planned, key=lambda batch: len(batch.latents))
    assert (len(one.latents), len(many.latents)) == (1, 200)
    assert loss_of(trainer, one) == loss_of(trainer, replace(one, weights=torch.ones_like(one.weights))) / 2
    cache = LatentCache(job, trainer.predictor.model)
    views = (View(row, job.framings[row], mirrored) for row, mirrored in ((0, False), (1, False), (1, True)))
    mirror, plain, flipped = (torch.from_numpy(cache.read(view)[0]) for view in views)
    assert mirror.equal(flipped)
    nearer = (many.latents - flipped).flatten(1).norm(dim=1) < (many.latents - plain).flatten(1).norm(dim=1)
    assert nearer.float().mean().item() == pytest.approx(0.25, abs=0.1)
