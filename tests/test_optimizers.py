"""Each optimizer option against its library, or against a formula."""

import json
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pkgutil import resolve_name

import pytest
import torch
from diffusers.optimization import get_scheduler
from kit import make_job, make_run, ready, ready_to_step, same_tensors, train_here, trained_weights, write
from safetensors.torch import load_file

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.runs.resuming import extend_run
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.optimizers import OPTIMIZERS
from tagloom.engine.settings.presets import default_steps
from tagloom.engine.training.data.batches import steps
from tagloom.engine.training.data.latents import LatentCache
from tagloom.engine.training.optimizers.schedules import rate_share
from tagloom.engine.training.optimizers.updaters import stochastic_round

EIGHT_BIT = pytest.param(
    "adamw8bit", marks=pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
)
BF16 = pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch has no bf16 training on a CPU")


FURTHER = {
    "came": "pytorch_optimizer:CAME",
    "lion": "pytorch_optimizer:Lion",
    "adamw_schedule_free": "schedulefree:AdamWScheduleFree",
    "prodigy_plus_schedule_free": "prodigyplus:ProdigyPlusScheduleFree",
    "dadapt_adam": "dadaptation:DAdaptAdam",
}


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
    if name in FURTHER:
        optimizer = resolve_name(FURTHER[name])(weights, rate, weight_decay=0.01)
        getattr(optimizer, "train", bool)()
        return optimizer
    return torch.optim.AdamW(weights, rate)


@pytest.mark.parametrize("name", ["adamw", EIGHT_BIT, "adafactor", "prodigy", *FURTHER])
def test_updates_equal_the_librarys_after_clipping(data, models, name):
    rate = 1 if OPTIMIZERS[name].finds_rate else 1e-3
    own = {"optimizer_args": "decouple=False"} if name == "dadapt_adam" else {}
    trainer, _ = ready(
        make_job(data, models["sd15"], optimizer=name, learning_rate=rate, warmup_steps=0, rank=32, **own)
    )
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
        stepper, _ = ready_to_step(job)
        trainer = stepper.trainer
        trainer.updater.update = lambda: None
        (step,) = steps(job, LatentCache(job, trainer.predictor.model), 0, trainer.predictor, False)
        assert sum(len(batch.latents) for batch in step.batches) == 12
        stepper.follow(replace(stepper.placement, images_at_once=images_at_once))
        return stepper.step(step.batches, 1), torch.cat([leaf.grad.flatten() for leaf in trainer.adapter.leaves])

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
        stepper, planned = ready_to_step(
            make_job(data, models["sd15"], fused_backward=fused, precision="bf16", **options)
        )
        trainer = stepper.trainer
        before = torch.cat([leaf.detach().flatten() for leaf in trainer.adapter.leaves])
        for number, batch in enumerate(planned, 1):
            stepper.step([batch], number)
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
        {"optimizer": "came", "mode": "lokr", "conv_rank": 2, "rank_dropout": 0.2, "max_weight_norm": 0.01},
        {"optimizer": "lion", "mode": "loha", "module_dropout": 0.2, "more_resolutions": "72", "batch_size": 2},
        {"optimizer": "adamw_schedule_free", "network_dropout": 0.2, "multires_noise_iterations": 4},
        {"optimizer": "prodigy_plus_schedule_free", "learning_rate": 1, "train_text_encoder": True, "rank": 32},
        {"optimizer": "dadapt_adam", "learning_rate": 1, "train_text_encoder": True, "text_encoder_steps": 3},
        pytest.param({"optimizer": "came", "mode": "full", "fused_backward": True}, marks=BF16),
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
    of_sd = "train_text_encoder text_encoder_lr min_snr_gamma sampler"
    assert values("sdxl", of_sd) == [False, None, 0, None]
    assert values("sdxl", of_sd, preset="character") == [True, 5e-5, 5, "euler_a"]
    assert values("anima", f"rank alpha learning_rate {of_sd}", preset="character") == [
        32,
        32,
        2e-5,
        False,
        None,
        0,
        None,
    ]
    assert values("flux", "rank alpha learning_rate sample_negative", preset="character") == [16, 16, 1e-4, None]
    assert values("sdxl", "mode optimizer fused_backward", preset="full") == ["full", "adafactor", True]
    assert values("sdxl", "learning_rate fused_backward", preset="character", mode="full", accumulation=2) == [
        4e-7,
        False,
    ]


def shares(**settings):
    return [rate_share(TrainSettings(warmup_steps=0, total_steps=20, **settings), number) for number in range(1, 21)]


def shares_of(make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
    scheduler = make_scheduler(optimizer)
    found = []
    for _ in range(20):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(found, abs=1e-6)


def test_further_schedules_equal_their_libraries():
    restarts = shares_of(lambda optimizer: get_scheduler("cosine_with_restarts", optimizer, None, 0, 20, num_cycles=3))
    assert shares(schedule="cosine_with_restarts", schedule_cycles=3) == restarts
    polynomial = shares_of(lambda optimizer: get_scheduler("polynomial", optimizer, None, 0, 20, power=2.5))
    assert shares(schedule="polynomial", schedule_power=2.5) == polynomial
    annealing = shares_of(lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8, eta_min=0.1))
    assert shares(schedule="cosine_waves", schedule_cycles=20 / 16, schedule_floor=0.1) == annealing
    left = [1 - step / 20 for step in range(20)]
    assert shares(schedule="rex") == pytest.approx([share / (0.1 + 0.9 * share) for share in left])


def test_a_share_of_the_run_is_counted_once_and_an_extension_keeps_it(tmp_path, data, models):
    run = make_run(tmp_path / "run", data, models["sd15"], epochs=5, steps=None, warmup_share=0.1)
    extend_run(run, 500)
    assert run.settings().warmup_steps == 6


def test_a_schedule_free_save_holds_the_average_that_its_library_gives(tmp_path, data, models):
    settings = {"optimizer": "adamw_schedule_free", "steps": 6, "learning_rate": 0.02, "save_precision": "fp32"}
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], optimizer_args="betas=0.8,0.99", **settings))
    moments = load_file(run.latest_state().folder / "optimizer.safetensors")
    saved = load_file(run.result)
    for name, training in trained_weights(run).items():  # y = 0.8 x + 0.2 z
        torch.testing.assert_close(0.8 * saved[name] + 0.2 * moments[f"{name}/z"], training)


@pytest.mark.parametrize("options", [{}, pytest.param({"mode": "full", "fused_backward": True}, marks=BF16)], ids=str)
def test_the_text_encoders_rest_after_their_last_step(tmp_path, data, models, options):
    settings = {"train_text_encoder": True, "text_encoder_steps": 2, "steps": 4, "save_every": 1, "keep_states": 4}
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], **settings, **options))
    states = [load_file(state.folder / "weights.safetensors") for state in run.states()]

    def moved(first, second):
        return {name.startswith(("lora_te", "text_encoder")) for name in first if not first[name].equal(second[name])}

    assert moved(*states[:2]) == {True, False}
    assert moved(states[1], states[3]) == {False}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"betas=.9,.95" "eps=1e-6"', {"betas": (0.9, 0.95), "eps": 1e-6}),
        (
            "betas = (0.9, 0.99), amsgrad=true\nweight_decay=0.1",
            {"betas": (0.9, 0.99), "amsgrad": True, "weight_decay": 0.1},
        ),
        ("eps=__import__('os')", "Use numbers"),
        ("eps=9**9**9", "Use numbers"),
        ("beta=0.9", "Did you mean 'betas'"),
        ("lr=1", "cannot set 'lr'"),
        ("amsgrad", "name=value"),
    ],
)
def test_optimizer_args_are_numbers_for_known_names(text, expected):
    if isinstance(expected, dict):
        assert TrainSettings(optimizer_args=text).optimizer_arguments == expected
    else:
        with pytest.raises(TagloomError, match=expected):
            TrainSettings(optimizer_args=text)


def test_a_preset_shuffles_sizes_the_run_and_saves_about_ten_times(data, models):
    job = make_job(data, models["sd15"], preset="character", steps=None, batch_size=2)
    assert (job.last_step, job.settings.save_every, job.captions.recipe.shuffle.shuffle_tags) == (600, 60, True)
    assert not make_job(data, models["sd15"], preset="style", shuffle_tags=False).captions.recipe.shuffle.shuffle_tags
    plain = make_job(data, models["sd15"], steps=None)
    assert (plain.last_step, plain.settings.save_every, plain.captions.recipe.shuffle.shuffle_tags) == (
        1000,
        None,
        False,
    )
    lengths = [default_steps(TrainSettings(preset="character"), images, 1) for images in (3, 25, 500, 5000)]
    assert lengths == [1000, 2500, 4000, 15_000]


def test_todays_presets_do_not_reach_a_stored_run(tmp_path, data, models):
    run = make_run(tmp_path / "run", data, models["sd15"], samples=True)
    header = run.header()
    header["settings"] = {name: value for name, value in header["settings"].items() if name != "sampler"}
    header["settings"]["preset"] = "character"
    (run.folder / "run.json").write_text(json.dumps(header))
    assert (run.settings().sampler, run.settings().sample_negative, run.settings().text_encoder_lr) == (
        None,
        None,
        None,
    )


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ([(64, 64)] * 5, {"batch_size": 4}),
        ([(64, 64)] * 8, {"batch_size": 4}),
        ([(64, 64), (64, 64), (128, 32), (32, 128), (96, 48)], {"batch_size": 4, "accumulation": 3}),
        ([(128, 128)] * 7, {"batch_size": 3, "resolution": 128, "more_resolutions": "64"}),
    ],
)
def test_a_preset_sees_as_many_images_as_it_promises_in_short_batches_too(tmp_path, models, sizes, settings):
    data = write(tmp_path, {f"tram {number}.png": size for number, size in enumerate(sizes)})
    job = make_job(data, models["sd15"], preset="character", steps=None, **settings)
    batches = islice(job.plan.batches(0), job.last_step * job.settings.accumulation)
    assert sum(len(picks.rows) for picks in batches) == pytest.approx(1000, abs=5)
