"""Each optimizer option against its library, or against a formula."""

from importlib.util import find_spec

import pytest
import torch
from diffusers.optimization import get_scheduler
from kit import make_job, make_run, ready, same_tensors, train_here, trained_weights
from safetensors.torch import load_file

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.data.batches import steps
from tagloom.engine.training.data.latents import LatentCache
from tagloom.engine.training.optimizers.schedules import rate_share
from tagloom.engine.training.optimizers.updaters import stochastic_round

EIGHT_BIT = pytest.param(
    "adamw8bit", marks=pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
)
BF16 = pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch has no bf16 training on a CPU")


def library_optimizer(name, weights, rate):
    if name == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(weights, rate, weight_decay=0.01, scale_parameter=False, relative_step=False)
    if name == "prodigy":
        from prodigyopt import Prodigy

        return Prodigy(weights, rate, weight_decay=0.01, use_bias_correction=True, safeguard_warmup=True)
    if name == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(weights, rate)
    return torch.optim.AdamW(weights, rate)


@pytest.mark.parametrize("name", ["adamw", EIGHT_BIT, "adafactor", "prodigy"])
def test_updates_equal_the_librarys_after_clipping(data, models, name):
    rate = 1 if name == "prodigy" else 1e-3
    trainer, _ = ready(make_job(data, models["sd15"], optimizer=name, learning_rate=rate, warmup_steps=0, rank=32))
    ours = list(trainer.adapter.parameters.values())
    start = [weight.detach().clone() for weight in ours]
    optimizer = library_optimizer(name, theirs := [weight.clone().requires_grad_() for weight in start], rate)
    torch.manual_seed(0)
    for number in range(1, 5):
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = mine.grad.normal_(0.1, number).clone()
        torch.nn.utils.clip_grad_norm_(theirs, 1)
        optimizer.step()
        trainer.updater.begin(number)
        trainer.updater.update()
    ours, theirs = (torch.cat([(w - s).flatten() for w, s in zip(ws, start, strict=True)]) for ws in (ours, theirs))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 4])
def test_schedules_equal_diffusers_after_a_warm_up_that_wastes_no_step(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
    (theirs,) = get_scheduler(
        schedule.replace("constant", "constant_with_warmup"), optimizer, None, warmup, 20
    ).lr_lambdas
    settings = TrainSettings(schedule=schedule, warmup_steps=warmup, total_steps=20)
    expected = [theirs(number if number <= warmup else number - 1) for number in range(1, 21)]
    assert [rate_share(settings, number) for number in range(1, 21)] == pytest.approx(expected)


def test_text_encoders_and_up_factors_have_their_own_rates(data, models):
    options = {"text_encoder_lr": 1e-4, "lora_plus": 8, "warmup_steps": 0, "weight_decay": 0, "max_grad_norm": 0}
    trainer, _ = ready(make_job(data, models["sdxl"], train_text_encoder=True, **options))
    before = {name: weight.detach().clone() for name, weight in trainer.adapter.parameters.items()}
    trainer.adapter.leaves[0].grad.fill_(1)
    trainer.updater.begin(1)
    trainer.updater.update()  # Adam's first step is as long as the rate
    for name, weight in trainer.adapter.parameters.items():
        rate = (1e-4 if name.startswith("lora_te") else 1e-3) * (8 if "lora_up" in name else 1)
        assert (before[name] - weight).mean().item() == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_accumulated_and_split_batches_give_the_gradient_of_one_large_batch(data, models, mode):
    def gradient(images_at_once, **settings):
        job = make_job(data, models["sd15"], mode=mode, steps=1, **settings)
        trainer, _ = ready(job)
        trainer.updater.update = lambda: None
        (step,) = steps(job, LatentCache(job, trainer.predictor.model), 0, trainer.predictor, False)
        assert sum(len(batch.latents) for batch in step.batches) == 12
        parts = [part for batch in step.batches for part in batch.split(images_at_once)]
        return trainer.step(parts, 1), torch.cat([leaf.grad.flatten() for leaf in trainer.adapter.leaves])

    # The three buckets hold four images each, so batches of three are uneven.
    whole = gradient(4, batch_size=4, accumulation=3)
    for other in (
        gradient(1, accumulation=12),
        gradient(3, batch_size=3, accumulation=6),
        gradient(3, batch_size=4, accumulation=3),
    ):
        torch.testing.assert_close(other, whole, atol=1e-5, rtol=1e-3)


def test_the_saved_model_is_the_moving_average_and_training_ignores_it(tmp_path, data, models):
    options = {"steps": 8, "save_every": 1, "keep_states": 8, "learning_rate": 0.02}
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], ema_decay=0.35, **options))
    assert same_tensors(
        trained_weights(run), trained_weights(train_here(make_run(tmp_path / "b", data, models["sd15"], **options)))
    )
    average = {}
    for number, state in enumerate(run.states()):
        decay = min(0.35, (1 + number) / (10 + number)) if number else 0
        for name, weight in load_file(state.folder / "weights.safetensors").items():
            average[name] = decay * average.get(name, 0) + (1 - decay) * weight
    saved = {name: tensor.float() for name, tensor in load_file(run.result).items() if "alpha" not in name}
    torch.testing.assert_close(saved, average, atol=2e-4, rtol=1e-3)


def test_rounding_by_chance_picks_a_neighbour_without_bias():
    gap, chance = 2.0**-7, torch.Generator().manual_seed(0)  # of bf16, from 1 to 2
    for sign in (1, -1):
        rounded = stochastic_round(torch.full((100_000,), sign * (1 + gap / 10)), chance).double()
        assert set(rounded.tolist()) == {sign, sign * (1 + gap)}
        assert (sign * rounded.mean().item() - 1) / gap == pytest.approx(0.1, abs=0.005)
    assert (
        stochastic_round(torch.tensor([0x7FFFFFFF] * 99, dtype=torch.int32).view(torch.float32), chance).isnan().all()
    )


@BF16
@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_the_fused_backward_pass_moves_bf16_weights_as_a_plain_one_would(data, models, name):
    options = {
        "mode": "full",
        "optimizer": name,
        "learning_rate": 1e-5,
        "warmup_steps": 0,
        "max_grad_norm": 0,
        "steps": 2,
    }
    moves = []
    for fused in (False, True):
        trainer, planned = ready(make_job(data, models["sd15"], fused_backward=fused, precision="bf16", **options))
        before = torch.cat([leaf.detach().flatten() for leaf in trainer.adapter.leaves])
        for number, batch in enumerate(planned, 1):
            trainer.step([batch], number)
        moves.append(torch.cat([leaf.detach().flatten() for leaf in trainer.adapter.leaves]).float() - before.float())
    assert before.dtype == torch.bfloat16
    assert all(leaf.grad is None for leaf in trainer.adapter.leaves)
    # Most of these steps are far below a bf16 weight's last bit, so they arrive only on average.
    assert (moves[0] @ moves[1] / (moves[0] @ moves[0])).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"accumulation": 3, "schedule": "cosine", "ema_decay": 0.9, "dora": True, "conv_rank": 2},
        {"optimizer": "adafactor", "train_text_encoder": True, "lora_plus": 4},
        {"optimizer": "prodigy", "learning_rate": 1, "rank": 1},
        pytest.param({"optimizer": "adamw8bit", "mode": "full"}, marks=EIGHT_BIT.marks),
        pytest.param({"optimizer": "adafactor", "mode": "full", "fused_backward": True}, marks=BF16),
        pytest.param({"mode": "full", "fused_backward": True}, marks=BF16),
    ],
    ids=str,
)
def test_every_optimizer_resumes_bit_for_bit_again_and_again(tmp_path, data, models, options):
    whole, broken = (
        make_run(tmp_path / name, data, models["sd15"], steps=7, warmup_steps=2, **options) for name in "ab"
    )
    train_here(whole)
    for stop in (1, 4, None):
        train_here(broken, stop)
    assert [state.step for state in broken.states()] == [4, 7]
    assert same_tensors(trained_weights(whole), trained_weights(broken))
    assert same_tensors(load_file(whole.result), load_file(broken.result))


def test_a_falling_schedule_can_be_chained_up_to_its_end_only(tmp_path, data, models):
    options = {"schedule": "linear", "warmup_steps": 1}
    whole = train_here(make_run(tmp_path / "whole", data, models["sd15"], steps=6, **options))
    first = train_here(make_run(tmp_path / "a", data, models["sd15"], steps=2, total_steps=6, **options)).latest_state()
    second = train_here(make_run(tmp_path / "b", data, models["sd15"], steps=4, start=first, **options))
    assert same_tensors(trained_weights(whole), trained_weights(second))
    with pytest.raises(TagloomError, match="at step 6, before 7"):
        make_job(data, models["sd15"], steps=5, start=first, **options)


def test_presets_fill_only_what_is_left_open():
    def values(family, names, **settings):
        done = FAMILIES[family].complete(TrainSettings(**settings), 512)
        assert FAMILIES[family].complete(done, 512) == done
        return [getattr(done, name) for name in names.split()]

    assert values("sd15", "mode rank alpha learning_rate optimizer") == ["lora", 16, 16, 1e-4, "adamw"]
    assert values("sd15", "rank alpha schedule", preset="style") == [32, 16, "constant"]
    assert values("sd15", "rank alpha learning_rate", preset="style", rank=16, optimizer="prodigy") == [16, 8, 1]
    assert values("sdxl", "mode optimizer fused_backward", preset="full") == ["full", "adafactor", True]
    assert values("sdxl", "learning_rate fused_backward", preset="character", mode="full", accumulation=2) == [
        4e-7,
        False,
    ]
