"""The arguments of kohya's sd-scripts, with their defaults."""

import math
from typing import Any

from ..dataset.formats.concepts import table, tables
from ..dataset.formats.toml_text import parse_toml
from ..errors import TagloomError
from ..files import read_text
from ..settings.optimizers import split_arguments
from ..settings.published import METADATA_KEY
from .kohya_data import put_data
from .kohya_network import has_network, put_network
from .kohya_rates import put_rates
from .own_settings import is_from_tagloom, put_own_settings
from .shared_keys import PRECISIONS, put_optimizer, put_optimizer_arguments, put_prompts
from .translation import Translation

_NO_EFFECT = """
    log_* logging_dir console_log_* wandb_* huggingface_* save_state* async_upload metadata_* no_metadata output_*
    training_comment config_file output_config save_model_as use_safetensors save_last_n_* mem_eff_* xformers sdpa
    diffusers_xformers attn_mode split_attn *_data_loader_* num_cpu_* cache_* *_cache_* skip_cache_check vae_*
    *_half_vae text_encoder_batch_size mixed_precision full_fp16 full_bf16 fp8_* gradient_checkpointing *offload*
    *blocks_to_swap lowram lowvram highvram torch_compile dynamo_* compile* ddp_* disable_mmap_* split_mode
    fused_optimizer_groups tokenizer_cache_dir t5xxl_device t5xxl_dtype sample_* validate_every_* validation_seed
    max_validation_steps debug_dataset v2 sdxl clip_g logit_mean logit_std mode_scale qwen3_max_token_length
    t5_max_token_length t5_tokenizer_path qwen_image_vae_2d huber_* discrete_flow_shift lr_scheduler_num_cycles
    lr_scheduler_power
"""
_FAR_END = 10**6  # steps, for a schedule whose waves have a fixed length
_SCHEDULES = {
    **dict.fromkeys(("constant", "constant_with_warmup", "adafactor"), "constant"),
    **{name: name for name in ("linear", "cosine", "cosine_with_restarts", "polynomial", "rex")},
    "cosine_with_min_lr": "cosine",
}
_LOSSES = {"l2": "mse", "l1": "l1", "huber": "pseudo_huber", "smooth_l1": "smooth_l1", "plain_huber": "huber"}
_SAMPLERS = {"ddim": "ddim", "euler": "euler", "k_euler": "euler", "euler_a": "euler_a", "k_euler_a": "euler_a"}


def translate_kohya(recipe: Translation) -> None:
    if METADATA_KEY in recipe.source:  # kohya's keys beside it say less
        put_own_settings(recipe)
        return
    recipe.ignore(_NO_EFFECT)
    recipe.family = recipe.family or _family(recipe)
    is_network = has_network(recipe)
    if is_network:
        put_network(recipe)
    else:
        recipe.put("mode", "full")
    _put_models(recipe)
    put_data(recipe)
    _put_length(recipe)
    _put_optimizer(recipe)
    put_rates(recipe, is_network)
    _put_schedule(recipe)
    _put_loss(recipe)
    if recipe.is_flow and not is_from_tagloom(recipe):
        _put_flow(recipe)
    recipe.copy_if_on(seed="seed", save_every="save_every_n_steps", fused_backward="fused_backward_pass")
    recipe.choose("save_precision", "save_precision", PRECISIONS)
    _put_samples(recipe)


def _family(recipe: Translation) -> str:
    """The Stable Diffusions take the same settings. Only clip_skip needs them told apart."""
    module = str(recipe.source.get("network_module")).lower()
    if "flux" in module or recipe.source.get("ae"):
        return "flux"
    if "anima" in module or recipe.source.get("qwen3"):
        return "anima"
    return "sdxl" if recipe.is_on("sdxl") else "sd15"


def _put_models(recipe: Translation) -> None:
    recipe.copy("pretrained_model_name_or_path", "model")
    for key, name in (("vae", "vae_file"), ("ae", "vae_file"), ("clip_l", "clip_file"), ("t5xxl", "text_encoder_file")):
        recipe.copy(key, name)
    recipe.copy("qwen3", "text_encoder_file")
    if recipe.family == "sd15":
        recipe.copy_if_on(clip_skip="clip_skip")
        if recipe.settings.get("clip_skip", 1) > 1 and recipe.is_on("v2"):  # kohya's SD 2 lacks the last layer
            recipe.put("clip_skip", recipe.settings["clip_skip"] + 1, "clip_skip", "v2")
    recipe.ignore("clip_skip")
    if recipe.is_on("v_parameterization"):
        recipe.put("prediction", "v_prediction", "v_parameterization")
        recipe.copy_if_on(scale_v_loss="scale_v_pred_loss_like_noise_pred", zero_terminal_snr="zero_terminal_snr")


def _put_length(recipe: Translation) -> None:
    """Repeats of the whole dataset are only longer epochs."""
    repeats = _dataset_repeats(recipe)
    epochs = {"epochs": "max_train_epochs", "save_every_epochs": "save_every_n_epochs"}
    for name, key in (epochs | {"sample_every_epochs": "sample_every_n_epochs"}).items():
        if count := recipe.number(key):
            recipe.put(name, count * repeats, key)
    if "epochs" in recipe.settings:
        recipe.ignore("max_train_steps")
    else:
        recipe.put("steps", recipe.number("max_train_steps") or 1600, "max_train_steps")
    recipe.copy_if_on(batch_size="train_batch_size", accumulation="gradient_accumulation_steps")


def _dataset_repeats(recipe: Translation) -> float:
    """It holds only for folders without repeats of their own. Those in train_data_dir have them in their names."""
    recipe.ignore("dataset_repeats")
    if recipe.source.get("dataset_repeats") in (None, 1):
        return 1
    if named := recipe.take("dataset_config"):
        have_repeats = _have_repeats(recipe, named)
    else:
        is_fine_tuning_tab = recipe.spellings.get("train_data_dir") == "image_folder"
        is_listed = is_fine_tuning_tab or recipe.take("in_json")
        have_repeats = [bool(recipe.take("train_data_dir")) and not is_listed]
    if not any(have_repeats):
        return recipe.number("dataset_repeats", 1) or 1
    if not all(have_repeats):
        recipe.refuse("dataset_repeats")
    return 1


def _have_repeats(recipe: Translation, dataset_config: Any) -> list[bool]:
    """For each of its folders."""
    if not (path := recipe.find(dataset_config, (".toml",))):
        return [True, False]  # either may be so
    content = parse_toml(str(path), read_text(path))
    general = table(content.get("general"))
    datasets = [general | dataset for dataset in tables(content.get("datasets"))]
    return ["num_repeats" in dataset | subset for dataset in datasets for subset in tables(dataset.get("subsets"))]


def _arguments(recipe: Translation, key: str) -> dict[str, Any]:
    value = recipe.take(key, "")
    try:
        if isinstance(value, list):
            value = " ".join(map(str, value))
        return split_arguments(str(value))
    except TagloomError:
        recipe.refuse(key)
        return {}


def _put_optimizer(recipe: Translation) -> None:
    usual = "adamw8bit" if recipe.is_on("use_8bit_adam") else "adamw"
    optimizer = put_optimizer(recipe, "optimizer_type", "lion" if recipe.is_on("use_lion_optimizer") else usual)
    arguments = _arguments(recipe, "optimizer_args")
    if optimizer == "adafactor":
        arguments = {"scale_parameter": True, "relative_step": True} | arguments
    put_optimizer_arguments(recipe, optimizer, arguments, "optimizer_args")
    recipe.copy("max_grad_norm", "max_grad_norm")
    is_clipped = recipe.settings.get("max_grad_norm") != 0
    if is_clipped and recipe.settings["mode"] == "full" and recipe.is_on("fused_optimizer_groups"):
        recipe.refuse("fused_optimizer_groups")  # it clips each tensor by itself


def _put_schedule(recipe: Translation) -> None:
    recipe.put("warmup_steps", 0)
    if recipe.word("optimizer_type").replace("_", "").endswith("schedulefree"):  # kohya gives these no schedule
        recipe.ignore("lr_*")
        return
    if recipe.take("lr_scheduler_type"):
        _put_torch_schedule(recipe)
        return
    recipe.choose("lr_scheduler", "schedule", _SCHEDULES, "constant")
    warmup = recipe.number("lr_warmup_steps")
    if recipe.word("lr_scheduler", "constant") != "constant":
        recipe.put("warmup_share" if 0 < warmup < 1 else "warmup_steps", warmup, "lr_warmup_steps")
    recipe.copy_if_on(schedule_cycles="lr_scheduler_num_cycles", schedule_power="lr_scheduler_power")
    if recipe.word("lr_scheduler") == "cosine_with_min_lr":
        recipe.copy_if_on(schedule_floor="lr_scheduler_min_lr_ratio")
        if (half_waves := recipe.number("lr_scheduler_num_cycles", 1)) != 1:
            recipe.put("schedule", "cosine_waves", "lr_scheduler")
            recipe.put("schedule_cycles", half_waves / 2, "lr_scheduler_num_cycles")
    recipe.ignore("lr_scheduler_min_lr_ratio")


def _put_torch_schedule(recipe: Translation) -> None:
    """CosineAnnealingLR falls for T_max steps, and rises again."""
    recipe.ignore("lr_scheduler lr_warmup_steps")
    arguments = _arguments(recipe, "lr_scheduler_args")
    try:
        half_wave = float(arguments.pop("T_max"))
        floor = float(arguments.pop("eta_min", 0)) / recipe.settings["learning_rate"]
        cycles = _FAR_END / (2 * half_wave)
    except (KeyError, ValueError, ZeroDivisionError):
        cycles = math.nan
    if not recipe.word("lr_scheduler_type").endswith("cosineannealinglr") or arguments or math.isnan(cycles):
        recipe.refuse("lr_scheduler_type")
        return
    recipe.put("schedule", "cosine_waves", "lr_scheduler_type")
    for name, value in (("total_steps", _FAR_END), ("schedule_cycles", cycles), ("schedule_floor", floor)):
        recipe.put(name, value, "lr_scheduler_args")


def _put_loss(recipe: Translation) -> None:
    recipe.choose("loss_type", "loss", _LOSSES)
    if recipe.settings.get("loss") not in (None, "mse", "l1"):
        recipe.copy("huber_c", "huber_delta", 0.1)
        recipe.copy("huber_schedule", "huber_schedule", "snr")
        recipe.require("huber_scale", 1)
    recipe.copy_if_on(
        min_snr_gamma="min_snr_gamma",
        debiased_estimation="debiased_estimation_loss",
        input_perturbation="ip_noise_gamma",
        masked_loss="alpha_mask",
    )
    if recipe.is_flow:  # kohya accepts these there, and draws plain noise
        recipe.ignore("noise_offset* adaptive_noise_scale multires_noise_* min_timestep max_timestep")
        return
    recipe.copy_if_on(noise_offset="noise_offset", min_timestep="min_timestep", max_timestep="max_timestep")
    if "noise_offset" in recipe.settings:
        recipe.copy_if_on(adaptive_noise_scale="adaptive_noise_scale")
    recipe.ignore("adaptive_noise_scale timestep_sampling sigmoid_scale model_prediction_type weighting_scheme")
    recipe.ignore("guidance_scale t5xxl_max_token_length apply_t5_attn_mask")
    recipe.copy_if_on(multires_noise_iterations="multires_noise_iterations")
    recipe.copy("multires_noise_discount", "multires_noise_discount")


def _put_flow(recipe: Translation) -> None:
    is_flux = recipe.family == "flux"
    sampling = recipe.word("timestep_sampling", "sigma" if is_flux else "sigmoid")
    if sampling not in ("sigma", "uniform", "sigmoid", "shift", "flux_shift") or (
        sampling == "flux_shift" and not is_flux
    ):
        recipe.refuse("timestep_sampling")
    recipe.put("timestep_sampling", "uniform" if sampling in ("sigma", "uniform") else "sigmoid", "timestep_sampling")
    if sampling in ("sigma", "shift"):
        recipe.copy("discrete_flow_shift", "timestep_shift", 3 if is_flux else 1)
    elif sampling != "flux_shift":
        recipe.put("timestep_shift", 1, "timestep_sampling")
    recipe.copy("sigmoid_scale", "sigmoid_scale")
    if sampling == "sigma":
        neutral = ["uniform", "none"]
    else:
        neutral = ["uniform", "none", "logit_normal", "mode"]
    recipe.require("weighting_scheme", *neutral)
    if is_flux:  # kohya's defaults for these two are not FLUX's
        if recipe.word("model_prediction_type") != "raw":
            recipe.refuse("model_prediction_type")
        if recipe.number("guidance_scale", 3.5) != 1:
            recipe.refuse("guidance_scale")
        recipe.require("t5xxl_max_token_length", 512)
    if recipe.family == "anima":
        recipe.require("qwen3_max_token_length", 512)
        recipe.require("t5_max_token_length", 512)


def _put_samples(recipe: Translation) -> None:
    recipe.copy_if_on(sample_every="sample_every_n_steps")
    if not (recipe.settings.get("sample_every") or recipe.settings.get("sample_every_epochs")):
        return
    named = str(recipe.take("sample_prompts", ""))
    lines = [] if named.lower().endswith((".txt", ".toml", ".json")) else named.splitlines()  # kohya_ss holds the text
    if path := recipe.find(named, (".txt",)):
        lines = read_text(path).splitlines()
    put_prompts(recipe, lines, "sample_prompts")
    if sampler := _SAMPLERS.get(recipe.word("sample_sampler")):
        recipe.put("sampler", sampler, "sample_sampler")
