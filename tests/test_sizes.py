"""Buckets' rules, several resolutions, even folders, and what is due in which epoch."""

from collections import Counter

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import IMAGE, make_job, make_run, ready, train_here, write
from PIL import Image

from tagloom.engine.dataset.images.buckets import enlargement, frame
from tagloom.engine.errors import TagloomError
from tagloom.engine.runs.account import Account
from tagloom.engine.settings.prompts import SamplePrompt, read_prompts
from tagloom.engine.settings.training_groups import BucketSettings
from tagloom.engine.training.outputs.samples import draw_samples, starting_noise

SIDES = st.integers(64, 5000)


@given(SIDES, SIDES, st.sampled_from([8, 32, 64]))
def test_without_upscaling_no_image_grows_and_large_ones_keep_their_bucket(width, height, step):
    framing = frame(width, height, 1024, BucketSettings(upscale=False, bucket_step=step))
    usual = frame(width, height, 1024, BucketSettings(bucket_step=step))
    assert enlargement(width, height, framing) <= 1
    assert framing.width % step == framing.height % step == 0
    assert framing == usual or enlargement(width, height, usual) > 1


@given(SIDES, SIDES)
def test_buckets_keep_within_their_limits(width, height):
    framing = frame(width, height, 1024, BucketSettings(min_bucket_side=640, max_bucket_side=1300, bucket_step=32))
    assert 640 <= min(framing[:2]) <= max(framing[:2]) <= 1300
    assert 0.75 * 1024**2 < framing.width * framing.height <= 1024**2


def test_the_check_says_that_a_560_px_image_is_enlarged(tagloom, tmp_path):
    write(tmp_path, {"a.png": (560, 560), "a.txt": "a cat"})
    assert "enlarged 1.8 times" in tagloom("check", tmp_path, "--resolution", 1024).out
    report = tagloom("check", tmp_path, "--resolution", 1024, "--no_upscale").out
    assert "enlarged" not in report
    assert "512x512 (1)" in report


def test_each_image_takes_turns_at_each_resolution(tmp_path, models):
    write(tmp_path, {f"{name}.png": (128, 128) for name in "abcd"})
    job = make_job(tmp_path, models["sd15"], more_resolutions="96, 128", epochs=3, steps=None, batch_size=2)
    _, batches = ready(job)
    seen = Counter()
    for picks, batch in zip(job.plan.batches(0), batches, strict=False):
        seen.update((row, batch.latents.shape[2] * 8) for row in picks.rows.tolist())
    assert seen == {(row, side): 1 for row in range(4) for side in (64, 96, 128)}


def test_folders_are_seen_equally_often(tagloom, tmp_path):
    write(
        tmp_path,
        {f"{folder}/{n}.png": IMAGE for folder, count in (("a", 30), ("b", 8), ("c", 3)) for n in range(count)},
    )
    records = tagloom("captions", tmp_path, "--balance_folders", "--epochs", 40, "--json").records
    draws = Counter(record["image"][0] for record in records)
    assert [count / 40 for count in draws.values()] == pytest.approx([30, 30, 30], abs=0.6)


def test_saves_and_samples_come_at_the_ends_of_epochs(tmp_path, data, models):
    settings = {"epochs": 6, "steps": None, "batch_size": 4, "accumulation": 2, "sample_steps": 1}
    run = train_here(
        make_run(tmp_path / "run", data, models["sd15"], save_every_epochs=2, sample_every_epochs=3, **settings)
    )
    assert list(run.saves()) == [3, 6, 9]  # an epoch is three batches
    assert list(Account.read(run).samples()) == [0, 5, 9]


def test_a_prompt_takes_kohyas_options():
    (prompt,) = read_prompts("a tram -- red --n blur, fog --W 832 --h 1216 --d 9007199254740993 --s 28 --l 5.5")
    assert prompt == SamplePrompt("a tram -- red", 832, 1216, 9007199254740993, 28, 5.5, "blur, fog")


@pytest.mark.parametrize(("line", "words"), [("a --ar 3:2", "cannot take --ar"), ("a --w wide", "width cannot be")])
def test_an_option_that_cannot_be_read_is_refused(data, models, line, words):
    with pytest.raises(TagloomError, match=words):
        make_job(data, models["sd15"], sample_prompts=line)


def test_a_prompts_options_do_what_the_settings_do(tmp_path, data, models):
    def picture(name, line, **settings):
        run = train_here(make_run(tmp_path / name, data, models["sdxl"], steps=1, sample_prompts=line, **settings))
        return Image.open(run.sample_at(0, 0))

    own = picture("own", "a cat --w 96 --h 64 --d 7 --s 2 --l 3 --n a dog")
    assert own.size == (96, 64)
    shared = {"sample_steps": 2, "sample_cfg": 3, "sample_negative": "a dog"}
    assert own.tobytes() == picture("shared", "a cat --w 96 --d 7", seed=5, **shared).tobytes()
    assert own.tobytes() != picture("other", "a cat --w 96 --d 8", **shared).tobytes()


@pytest.mark.parametrize(
    ("sampler", "kind"),
    [("euler", "EulerDiscrete"), ("euler_a", "EulerAncestralDiscrete"), ("dpmpp_2m", "DPMSolverMultistep")],
)
def test_each_sampler_draws_what_diffusers_pipeline_draws(data, models, sampler, kind):
    job = make_job(data, models["sd15"], samples=True, sampler=sampler, sample_steps=4)
    predictor = ready(job)[0].predictor
    (ours,) = draw_samples(predictor, [SamplePrompt("a cat")], job.captions)
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(models["sd15"], safety_checker=None)
    pipeline.scheduler = getattr(diffusers, f"{kind}Scheduler")(**predictor.model.schedule, timestep_spacing="trailing")
    noise = starting_noise(predictor, 0, 0)
    (theirs,) = pipeline(
        "a cat", num_inference_steps=4, guidance_scale=5, latents=noise, generator=torch.manual_seed(0)
    ).images
    assert np.abs(np.array(ours, int) - np.array(theirs, int)).max() <= 1
