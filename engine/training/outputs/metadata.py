"""What a trained file says about itself, in kohya's, ModelSpec's and its own terms. It holds no local path."""

import json
from dataclasses import asdict, replace
from typing import Any

from ...dataset.length import planned_steps, steps_for_epochs
from ...runs.job import TrainingJob
from ...settings import SETTINGS, TrainSettings
from ...settings.presets import with_saves
from ...settings.published import METADATA_KEY, TRAINING_COMMENT, is_published
from ...settings.unused import used_settings
from ..predictor import Predictor

_KOHYA_LOSSES = {"mse": "l2", "pseudo_huber": "huber", "huber": "plain_huber"}


def describe_training(name: str, job: TrainingJob, predictor: Predictor, step: int) -> dict[str, str]:
    settings = job.settings
    recipe = job.captions.recipe
    size = job.resolution
    arguments = {"weight_decay": settings.decay} | settings.optimizer_spec.usual_options | settings.optimizer_arguments
    values = {
        "format": "pt",
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.title": name,
        "modelspec.resolution": f"{size}x{size}",
        "ss_output_name": name,
        "ss_training_comment": TRAINING_COMMENT,
        "ss_sd_model_name": job.checkpoint.name,
        "ss_steps": step,
        "ss_max_train_steps": job.last_step,
        "ss_epoch": job.plan.locate(step * settings.accumulation)[0],
        "ss_num_train_images": round(job.captions.multiplies.sum()),
        "ss_num_batches_per_epoch": job.plan.batches_in(0),
        "ss_batch_size_per_device": settings.batch_size,
        "ss_resolution": tuple(settings.only_size) or (size, size),
        "ss_enable_bucket": not settings.fixed_size,
        "ss_learning_rate": settings.learning_rate,
        "ss_text_encoder_lr": _text_encoder_lr(settings),
        "ss_gradient_accumulation_steps": settings.accumulation,
        "ss_min_snr_gamma": settings.min_snr_gamma or None,
        "ss_noise_offset": settings.noise_offset or None,
        "ss_loss_type": _KOHYA_LOSSES.get(settings.loss, settings.loss),
        "ss_huber_c": settings.huber_delta,
        "ss_huber_schedule": settings.huber_schedule,
        "ss_debiased_estimation": settings.debiased_estimation,
        "ss_ip_noise_gamma": settings.input_perturbation or None,
        "ss_adaptive_noise_scale": settings.adaptive_noise_scale or None,
        "ss_multires_noise_iterations": settings.multires_noise_iterations or None,
        "ss_multires_noise_discount": settings.multires_noise_discount,
        "ss_bucket_no_upscale": not settings.upscale,
        "ss_lr_scheduler": settings.schedule.replace("constant", "constant_with_warmup"),
        "ss_lr_warmup_steps": settings.warmup_steps,
        "ss_optimizer": f"{settings.optimizer}({','.join(f'{name}={value}' for name, value in arguments.items())})",
        "ss_max_grad_norm": 0.0 if settings.fused_backward else settings.max_grad_norm,
        "ss_mixed_precision": predictor.hardware.precision.replace("fp32", "no"),
        "ss_seed": recipe.seed,
        "ss_shuffle_caption": recipe.shuffle.shuffle_tags,
        "ss_keep_tokens": recipe.shuffle.keep_tags + 1,
        "ss_max_token_length": recipe.limit.room,
        METADATA_KEY: json.dumps(published_settings(job)),
    }
    if settings.metadata_tags:
        values["ss_tag_frequency"] = json.dumps({"dataset": dict(job.trained_tags.most_common(10_000))})
    values |= predictor.adapter.metadata()
    return {key: str(value) for key, value in values.items()} | predictor.model.metadata(not settings.trains_base)


def published_settings(job: TrainingJob) -> dict[str, Any]:
    """Those that train the same again from the start, on one card."""
    values = _caption_settings(job) | used_settings(_as_one_run(job))
    return {name: value for name, value in values.items() if is_published(name) and value is not None}


def _caption_settings(job: TrainingJob) -> dict[str, Any]:
    recipe = job.captions.recipe
    parts: list[Any] = [*job.captions.dataset.sources, *recipe.steps, recipe.shuffle, recipe.limit]
    values = {"seed": recipe.seed}
    for part in parts:  # nodes can wire several of a kind, and a switch is on if any has it on
        values |= {name: value for name, value in asdict(part).items() if values.get(name) is not True}
    return values


def _as_one_run(job: TrainingJob) -> TrainSettings:
    """Without what was worked out from the run's length, so that it follows another length too."""
    settings = job.settings
    if job.start or not settings.epochs or planned_steps(job.plan, settings) != job.last_step:
        settings = replace(settings, steps=job.last_step, epochs=None)
    if settings.total_steps == job.last_step:
        settings = replace(settings, total_steps=None)
    epochs = settings.text_encoder_epochs
    if epochs and settings.text_encoder_steps == steps_for_epochs(job.plan, settings, epochs):
        settings = replace(settings, text_encoder_steps=None)
    without_saves = replace(settings, save_every=None)
    if with_saves(without_saves, job.last_step) == settings:
        settings = without_saves
    if not settings.samples:  # off would silence the prompts that someone adds
        settings = replace(settings, samples=None)
    batches = min(settings.accumulation * settings.processes, SETTINGS["accumulation"].high)
    return replace(settings, accumulation=int(batches))


def _text_encoder_lr(settings: TrainSettings) -> float | None:
    if not settings.train_text_encoder:
        return None
    if settings.text_encoder_lr is None:
        return settings.learning_rate
    return settings.text_encoder_lr
