"""Each option of the loss against a formula."""

from collections import Counter

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from kit import IMAGE, loaded, loss_of, make_job, ready, write
from PIL import Image

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.sd.variants import SCHEDULE
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.data.noise import pyramid_noise, shaped_noise
from tagloom.engine.training.losses import errors_of
from tagloom.engine.training.objectives import make_objective

EVERY_LEVEL = (torch.arange(1000) + 0.5) / 1000


def posed(levels, schedule=None, **settings):
    schedule = SCHEDULE | {"prediction_type": "epsilon"} | (schedule or {})
    return make_objective(schedule, TrainSettings(**settings), torch.device("cpu")).add_noise(
        *torch.ones(2, 1, 1, 1, 1), levels
    )


def errors(trainer, batch):
    """Of the prediction, with diffusers' noising."""
    time = (batch.timestep_quantiles * 1000).long()
    noisy = DDPMScheduler(**SCHEDULE).add_noise(batch.latents, batch.noise, time)
    with trainer.predictor.evaluating():
        return (
            trainer.predictor.predict(noisy, time, trainer.predictor.encode(batch.tokens) | batch.conditions)
            - batch.noise
        )


@pytest.mark.parametrize(("prediction", "zero"), [("epsilon", False), ("v_prediction", False), ("v_prediction", True)])
def test_min_snr_weights(prediction, zero):
    schedule = {"prediction_type": prediction, "rescale_betas_zero_snr": zero}
    alphas = DDPMScheduler(**SCHEDULE | schedule).alphas_cumprod.double().numpy()
    snr, weights = alphas / (1 - alphas), posed(EVERY_LEVEL, schedule, min_snr_gamma=5).weights.numpy()
    assert weights == pytest.approx(np.minimum(snr, 5) / (snr + (prediction != "epsilon")), rel=1e-3)
    assert weights[np.abs(snr - 1).argmin()] == pytest.approx(1 if prediction == "epsilon" else 0.5, abs=0.01)
    assert (snr[-1] == 0) == zero


def test_the_loss_weighs_each_image_by_its_timestep(data, models):
    trainer, (batch, *_) = ready(make_job(data, models["sd15"], batch_size=4, min_snr_gamma=0.5))
    alphas = DDPMScheduler(**SCHEDULE).alphas_cumprod[(batch.timestep_quantiles * 1000).long()]
    weights = (0.5 * (1 - alphas) / alphas).clamp(max=1)
    assert weights.min() < 0.9
    assert loss_of(trainer, batch) == pytest.approx(
        (errors(trainer, batch).square().mean((1, 2, 3)) * weights).mean().item(), 1e-4
    )


def test_the_timestep_range_is_covered_evenly():
    times = posed(torch.cat([EVERY_LEVEL, torch.ones(1)]), min_timestep=200, max_timestep=700).time
    assert times.tolist() == [200 + number // 2 for number in range(1000)] + [699]


def test_huber_loss(data, models):
    trainer, (batch, *_) = ready(make_job(data, models["sd15"], batch_size=2, loss="huber", huber_delta=0.7))
    size = errors(trainer, batch).abs()
    assert loss_of(trainer, batch) == pytest.approx(
        torch.where(size < 0.7, size**2, 1.4 * size - 0.49).mean().item(), 1e-4
    )


def test_zero_terminal_snr_reaches_the_schedule_and_the_file(tmp_path, models):
    model = loaded(models["sd2"], zero_terminal_snr=True)
    assert posed(torch.ones(1), model.schedule).target.item() == -1  # pure noise: v is the negated picture
    model.export(tmp_path / "m.safetensors", {}, {})
    assert loaded(tmp_path / "m.safetensors").schedule["rescale_betas_zero_snr"]
    assert not loaded(tmp_path / "m.safetensors", zero_terminal_snr=False).schedule["rescale_betas_zero_snr"]
    with pytest.raises(TagloomError, match="predicts v"):
        loaded(models["sd15"], zero_terminal_snr=True)


def test_noise_offset_shifts_each_channel_of_each_image(tmp_path, models):
    write(tmp_path, {"a.png": IMAGE, "multiply.txt": "256"})
    plain, shifted = (
        ready(make_job(tmp_path, models["sd15"], steps=1, batch_size=256, noise_offset=x))[1][0] for x in (0, 0.1)
    )
    shifts = (shifted.noise - plain.noise).flatten(2)
    assert shifts.std(2).max() < 1e-6
    assert (shifts.mean().item(), shifts.std(1).square().mean().sqrt().item()) == pytest.approx((0, 0.1), abs=0.01)


@pytest.mark.parametrize("source", ["a-masklabel.png", "a.mask.png", "alpha"])
@pytest.mark.parametrize("mirrored", [False, True])
def test_masked_loss(tmp_path, models, source, mirrored):
    mask = np.zeros((128, 128), np.uint8)
    mask[:, :32], mask[:, 32:64] = 255, 51
    image = Image.open(write(tmp_path, {"a.png": (128, 128)}) / "a.png").convert("RGBA")
    if source == "alpha":
        image.putalpha(Image.fromarray(mask))
    else:
        Image.fromarray(mask).save(tmp_path / source)
    image.save(tmp_path / "a.png")
    job = make_job(tmp_path, models["sd15"], masked_loss=True, flip_p=float(mirrored))
    assert len(job.pictures) == 1
    trainer, (batch, *_) = ready(job)
    columns = torch.tensor([1, 1, 0.2, 0.2, 0, 0, 0, 0][:: -1 if mirrored else 1])
    assert loss_of(trainer, batch) == pytest.approx((errors(trainer, batch).square() * columns).mean().item(), 0.02)
    assert ready(make_job(tmp_path, models["sd15"]))[1][0].weights.eq(1).all()


def test_a_mask_of_another_shape_is_named(tmp_path, models):
    write(tmp_path, {"a.png": IMAGE, "a-masklabel.png": (64, 32)})
    with pytest.raises(TagloomError, match=r"a-masklabel\.png: this mask has another shape"):
        make_job(tmp_path, models["sd15"], masked_loss=True)


def test_a_dataset_files_flip_p_wins_over_the_setting(tmp_path, models):
    write(tmp_path, {"a.png": IMAGE, "b.png": IMAGE, "b.yaml": "flip_p: 0"})
    assert make_job(tmp_path, models["sd15"], flip_p=0.5).flip_chances == [0.5, 0]


def test_regularisation_images_are_drawn_as_often_without_the_trigger(tagloom, tmp_path, models):
    write(
        tmp_path,
        {"a.png": IMAGE, "a.txt": "dog", "a.yaml": "multiply: 6", "reg/a dog.png": IMAGE, "reg/b dog.png": IMAGE},
    )
    options = {"regularisation_data": tmp_path / "reg", "regularisation_weight": 0.25, "trigger": "ohwx"}
    job = make_job(tmp_path, models["sd15"], steps=None, epochs=1, **options)
    assert sorted(draw.caption for draw in job.captions.preview()) == ["a dog"] * 3 + ["b dog"] * 3 + ["ohwx, dog"] * 6
    assert sorted(batch.weights.mean().item() for batch in ready(job)[1]) == [0.25] * 6 + [1] * 6


QUANTILES = torch.tensor([0.0005, 0.3005, 0.9995])
ALPHAS = DDPMScheduler(**SCHEDULE).alphas_cumprod[[0, 300, 999]]
SNR = (ALPHAS / (1 - ALPHAS)).clamp(max=1000)


def noised(prediction="epsilon", perturbation=None, **settings):
    torch.manual_seed(0)
    schedule = SCHEDULE | {"prediction_type": prediction, "training_shift": 1.0} if prediction == "flow" else SCHEDULE
    objective = make_objective(
        schedule | {"prediction_type": prediction}, TrainSettings(**settings), torch.device("cpu")
    )
    return objective.add_noise(*torch.randn(2, 3, 4, 2, 2), QUANTILES, perturbation)


def test_debiasing_and_v_scaling_weigh_by_the_snr():
    torch.testing.assert_close(noised(debiased_estimation=True).weights, SNR**-0.5)
    torch.testing.assert_close(noised("v_prediction", debiased_estimation=True).weights, 1 / (SNR + 1))
    torch.testing.assert_close(noised("v_prediction", scale_v_loss=True).weights, SNR / (SNR + 1))


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "flow"])
def test_a_perturbation_reaches_the_input_and_not_the_target(prediction):
    plain = noised(prediction)
    perturbed = noised(prediction, torch.ones(3, 4, 2, 2))
    share = plain.time if prediction == "flow" else (1 - ALPHAS).sqrt()
    torch.testing.assert_close((perturbed.noisy - plain.noisy)[:, 0, 0, 0], share)
    assert perturbed.target.equal(plain.target)


def test_sigmoid_scale_widens_the_logit_normal():
    normal = torch.distributions.Normal(0, 1).icdf(QUANTILES)
    torch.testing.assert_close(noised("flow", sigmoid_scale=1.6).time, torch.sigmoid(1.6 * normal))


@pytest.mark.parametrize("schedule", ["constant", "snr", "exponential"])
def test_the_pseudo_huber_losses(schedule):
    task = noised()
    delta = {
        "constant": torch.full((3,), 0.1),
        "snr": 0.9 / (1 + ((1 - ALPHAS) / ALPHAS).sqrt()) ** 2 + 0.1,
        "exponential": 0.1 ** torch.tensor([0, 0.3, 0.999]),
    }[schedule]
    for loss, factor in (("pseudo_huber", delta), ("smooth_l1", 1)):
        errors = errors_of(task.target + 0.5, task, TrainSettings(loss=loss, huber_schedule=schedule))
        torch.testing.assert_close(errors[:, 0, 0, 0], 2 * factor * ((0.25 + delta**2).sqrt() - delta))


def test_multires_noise_has_unit_variance_and_more_of_the_low_frequencies():
    white = np.random.default_rng(0).standard_normal((4, 64, 64), np.float32)
    twin = np.random.default_rng(1)
    expected = torch.from_numpy(white)
    for level in range(3):
        side = int(64 / twin.uniform(2, 4) ** level)
        coarse = torch.from_numpy(twin.standard_normal((1, 4, side, side), np.float32))
        expected = expected + 0.5**level * torch.nn.Upsample((64, 64), mode="bilinear")(coarse)[0]
    ours = torch.from_numpy(pyramid_noise(white, np.random.default_rng(1), 3, 0.5))
    torch.testing.assert_close(ours, expected / expected.std())
    assert torch.nn.functional.avg_pool2d(ours, 8).std() > 1.2 / 8


def test_the_adaptive_offset_grows_with_a_channels_mean():
    latents = np.array([0, -2], np.float32)[:, None, None]
    offsets = [
        shaped_noise(0 * latents, latents, 7, TrainSettings(noise_offset=0.1, adaptive_noise_scale=scale))
        for scale in (0, 0.2)
    ]
    assert (offsets[1] / offsets[0]).flatten().tolist() == pytest.approx([1, 5])


def test_masks_can_keep_a_floor_be_left_out_and_be_normalised(tmp_path, models):
    mask = Image.new("L", (64, 64))
    mask.paste(255, (0, 0, 16, 64))
    mask.save(write(tmp_path, {"a.png": (64, 64)}) / "a-masklabel.png")
    options = {"unmasked_weight": 0.2, "unmasked_probability": 0.3, "normalise_masks": True}
    _, batches = ready(make_job(tmp_path, models["sd15"], steps=100, masked_loss=True, **options))
    rows = Counter(tuple(round(value, 3) for value in batch.weights[0, 0, 0, [0, 7]].tolist()) for batch in batches)
    assert rows.keys() == {(1, 1), (2.5, 0.5)}
    assert 18 < rows[1, 1] < 42
