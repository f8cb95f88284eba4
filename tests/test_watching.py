"""Samples, validation and TensorBoard."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, DiffusionPipeline
from kit import TAGLOOM, make_job, make_run, ready, same_tensors, tokens, train_here, trained_weights
from PIL import Image

from tagloom.engine.families.sd.variants import SCHEDULE
from tagloom.engine.randomness import generator
from tagloom.engine.runs.account import Account
from tagloom.engine.runs.run import Run
from tagloom.engine.settings.prompts import SamplePrompt
from tagloom.engine.training.data.latents import LatentCache, View
from tagloom.engine.training.outputs.samples import draw_samples, starting_noise

WATCHED = {"samples": True, "sample_every": 2, "sample_steps": 2, "save_every": 3, "steps": 6}


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_samples_equal_diffusers_pipeline(data, models, family):
    job = make_job(data, models[family], samples=True, sample_steps=4, sample_cfg=3, sample_negative="blurry")
    trainer, _ = ready(job)
    (ours,) = draw_samples(trainer.predictor, [SamplePrompt("a cat, red hat")], job.captions)
    pipeline = DiffusionPipeline.from_pretrained(models[family])
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    options = {"num_inference_steps": 4, "guidance_scale": 3, "latents": starting_noise(trainer.predictor, 0, 0)}
    (theirs,) = pipeline("a cat, red hat", negative_prompt="blurry", **options).images
    assert np.array(ours).std() > 5
    assert np.abs(np.array(ours, int) - np.array(theirs, int)).max() <= 1


@pytest.mark.parametrize("options", [{"ema_decay": 0.9}, {"mode": "full", "train_text_encoder": True}], ids=str)
def test_neither_samples_nor_validation_change_the_weights(tmp_path, data, models, options):
    options |= {"validation_images": 2}
    watched = train_here(make_run(tmp_path / "a", data, models["sd15"], **WATCHED | options))
    seldom = train_here(make_run(tmp_path / "b", data, models["sd15"], steps=6, **options))
    assert same_tensors(trained_weights(watched), trained_weights(seldom))
    account = Account.read(watched)
    assert (list(account.samples()), list(account.progress.validation)) == ([0, 2, 4, 6], [0, 3, 6])
    assert account.progress.validation[6] == Account.read(seldom).progress.validation[6]
    assert not Account.read(seldom).samples()


def test_held_out_images_are_never_trained_and_give_the_best_save(tagloom, tmp_path, data, models):
    flags = ["--validation_images", 2, "--save_every", 5, "--epochs", 2, "--log_captions", "--learning_rate", 0.01]
    result = tagloom("train", "--data", data, "--model", models["sd15"], "--out", tmp_path, *flags)
    job, account = (run := Run(tmp_path)).job(), Account.read(run)
    held = [job.captions.dataset.examples[row] for row in job.held_out]
    trained = {json.loads(line)["image"] for line in run.caption_log.read_text().splitlines()}
    assert (len(held), len(trained), trained & {example.name for example in held}) == (2, 10, set())
    losses = account.progress.validation
    assert str(account.run.saves()[min((5, 10, 15, 20), key=losses.get)]) in result.out.splitlines()[-1]
    assert not make_job(data, models["sd15"]).held_out


def test_the_validation_loss_is_the_mean_over_four_fixed_timesteps(tmp_path, data, models):
    options = {"validation_images": 2, "caption_dropout": 1, "weighted_shuffle": False, "steps": 1}
    job = (run := train_here(make_run(tmp_path / "run", data, models["sd15"], **options))).job()
    trainer, losses = ready(job)[0], []
    for row in job.held_out:
        mean, deviation, _ = LatentCache(job, trainer.predictor.model).read(View(row, job.framings[row]))
        key = job.captions.keys(job.captions.once())[row]
        posterior_noise, noise = torch.from_numpy(
            generator(key, "noise").standard_normal((2, 1, *mean.shape), np.float32)
        )
        text = trainer.predictor.encode(tokens(job.captions.dataset.examples[row].caption, weighted_shuffle=False))
        for time in torch.tensor([[125], [375], [625], [875]]):
            noisy = DDPMScheduler(**SCHEDULE).add_noise(
                torch.tensor(mean) + torch.tensor(deviation) * posterior_noise, noise, time
            )
            with trainer.predictor.evaluating():
                losses.append((trainer.predictor.predict(noisy, time, text) - noise).square().mean().item())
    assert Account.read(run).progress.validation[0] == pytest.approx(np.mean(losses), 1e-5)


def test_tensorboard_gets_the_same_figures(tmp_path, data, models):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train_here(make_run(tmp_path / "run", data, models["sd15"], tensorboard=True, validation_images=1, **WATCHED))
    board, progress = EventAccumulator(str(run.folder / "tensorboard")).Reload(), Account.read(run).progress
    for name, points in (("training", dict(progress.losses)), ("validation", progress.validation)):
        assert {event.step: event.value for event in board.Scalars(f"loss/{name}")} == pytest.approx(points)
    assert [event.step for event in board.Images("samples/1")] == [0, 2, 4, 6]


def test_any_prompt_works_in_any_locale_and_names_no_file(tmp_path, data, models):
    prompts = ["猫", "a/../very:long? " * 25 + "end"]
    (tmp_path / "c.yaml").write_text(
        f"sample_prompts:\n- 猫\n- '{prompts[1]}'\nsample_steps: 1\nsteps: 1", encoding="utf-8"
    )
    command = [*TAGLOOM, "train", "--data", data, "--model", models["sd15"], "--out", "run", "--config", "c.yaml"]
    subprocess.run(
        command,
        check=True,
        cwd=tmp_path,
        env=os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"},
    )
    paths = Account.read(Run(tmp_path / "run")).samples()[1]
    assert [path.name for path in paths] == ["step-000001-01.png", "step-000001-02.png"]
    assert [Image.open(path).text["Description"] for path in paths] == prompts
