"""What a trained file says about itself, in kohya's and ModelSpec's terms. It holds no local path."""

import json

from ...runs.job import Job
from ...runs.run import TRAINING_COMMENT
from ...settings import TrainSettings
from ..predictor import Predictor

_KOHYA_LOSSES = {"mse": "l2", "pseudo_huber": "huber", "huber": "plain_huber"}


def describe_training(name: str, job: Job, predictor: Predictor, step: int) -> dict[str, str]:
    settings = job.settings
    recipe = job.captions.recipe
    size = job.resolution
    arguments = {"weight_decay": settings.decay} | settings.optimizer_arguments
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
    }
    if settings.metadata_tags:
        values["ss_tag_frequency"] = json.dumps({"dataset": dict(job.trained_tags.most_common(10_000))})
    values |= predictor.adapter.metadata()
    return {key: str(value) for key, value in values.items()} | predictor.model.metadata(not settings.trains_base)


def _text_encoder_lr(settings: TrainSettings) -> float | None:
    if not settings.train_text_encoder:
        return None
    return settings.learning_rate if settings.text_encoder_lr is None else settings.text_encoder_lr
