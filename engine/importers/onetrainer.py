"""OneTrainer's config or preset, with its concepts and its defaults."""

from fnmatch import fnmatchcase
from typing import Any

from ..dataset.formats.concepts import as_concepts, concept_subset, tables, trained_concepts
from ..files import read_text
from ..settings.optimizers import OPTIMIZERS
from ..settings.prompts import SamplePrompt
from ..settings.tokenizers import TOKEN_LIMITS
from .shared_keys import (
    PRECISIONS,
    prompt_line,
    put_folders,
    put_optimizer,
    put_optimizer_arguments,
    put_prompts,
    put_resolutions,
    whole_numbers,
)
from .translation import Translation, flattened

_NO_EFFECT = """
    *__version debug_* *_dir offline_mode tensorboard* validat* continue_last_backup prevent_overwrites
    include_train_config multi_gpu device_indexes *gradient_reduce* output_model_* *offload* compile *latent_caching
    clear_cache_* dataloader_* *_device *dtype enable_autocast_cache only_cache frames attention_mechanism
    vb_loss_strength quantization.* cloud.* secrets.* *backup* sample_* samples_to_* non_ema_sampling save_skip_first
    save_filename_prefix embedding* *_embeddings preserve_embedding_norm oft_* lokr_* lora_* peft_type
    optimizer_defaults.* *.gradient_checkpointing *.include *.train_embedding gradient_checkpointing prior.*
    unconditional_transformer.* text_encoder_[34]* vae.* effnet_encoder.* decoder* *_sequence_length ema_* huber_delta
    loss_weight_strength unmasked_* normalize_masked_area_loss learning_rate_cycles *.stop_training_after* *.train
    *.learning_rate layer_filter_regex concept_file_name transformer.guidance_scale unet.guidance_scale
    text_encoder*.guidance_scale timestep_shift dynamic_timestep_shifting
"""
_FAMILIES = {
    "stable_diffusion_15": "sd15",
    **dict.fromkeys((f"stable_diffusion_{v}{kind}" for v in (20, 21) for kind in ("", "_base")), "sd2"),
    "stable_diffusion_xl_10_base": "sdxl",
    "flux_dev_1": "flux",
    "anima": "anima",
    "z_image": "z_image",
    "flux_2": "flux2",
    "krea_2": "krea2",
}
_SCHEDULES = {
    **{name: name for name in ("constant", "linear", "cosine", "rex")},
    "adafactor": "constant",
    "cosine_with_restarts": "cosine_waves",
    "cosine_with_hard_restarts": "cosine_with_restarts",
}
_LAYER_PRESETS = {
    "attn-mlp": {
        "flux": "attn, ff.net, proj_mlp",
        "anima": "attn1, attn2, ff",
        "z_image": "attention, feed_forward, not refiner",
        "flux2": "attn, ff",
        "krea2": "attn, ff",
        "": "attentions",
    },
    "attn-only": {"": "attn"},
    "blocks": {"": "transformer_block"},
}
_WITHOUT_REFINERS = "^(?=.*attention)(?!.*refiner).*,^(?=.*feed_forward)(?!.*refiner).*"  # attn-mlp, for Z-Image
_LENGTHS = {
    "flux": ("text_encoder_2_sequence_length", 77, "t5"),
    "flux2": ("text_encoder_sequence_length", 512, "qwen"),
}
_WHOLE_LENGTH = 512  # which Tagloom's limits fill, with an end marker or a chat template
# Switches of its own versions of the optimizers.
_OPTIMIZER_EXTRAS = ("cautious", "maximize", "amsgrad", "ams_bound")
_FOLDED_ARGUMENTS = {"came": ("eps", "beta3"), "adafactor": ("eps2",)}  # they go into arguments of other names
_CONCEPT_SWITCHES = (
    "image.enable_fixed_* image.enable_random_[rbcshm]* image.enable_resolution_override text.caps_*_enable"
)


def translate_onetrainer(recipe: Translation) -> None:
    recipe.source = flattened(recipe.source)
    recipe.ignore(_NO_EFFECT)
    if (kind := recipe.word("model_type", "stable_diffusion_15")) not in _FAMILIES:
        recipe.refuse("model_type")
    recipe.family = _FAMILIES.get(kind, "sd15")
    denoiser = "transformer" if recipe.is_flow else "unet"
    _put_method(recipe)
    recipe.copy("base_model_name", "model")
    recipe.copy("vae.model_name", "vae_file")
    recipe.require(f"{denoiser}.train", True)
    recipe.require(f"{denoiser}.stop_training_after_unit", "never")
    recipe.require(f"{denoiser}.guidance_scale", 1)
    recipe.require("multi_gpu", False)  # the file does not say by how many cards the batch is multiplied
    recipe.copy("epochs", "epochs", 100)
    recipe.copy_if_on(batch_size="batch_size", accumulation="gradient_accumulation_steps")
    _put_resolution(recipe)
    _put_optimizer(recipe)
    recipe.copy("learning_rate", "learning_rate", 3e-6)
    recipe.copy(f"{denoiser}.learning_rate", "learning_rate")
    _put_text_encoders(recipe)
    _put_token_limit(recipe)
    _put_schedule(recipe)
    _put_loss(recipe)
    _put_timesteps(recipe)
    _put_concepts(recipe)
    _put_outputs(recipe)


def _put_method(recipe: Translation) -> None:
    method = recipe.word("training_method", "fine_tune")
    if method not in ("lora", "fine_tune"):
        recipe.refuse("training_method")
    if method == "fine_tune":
        recipe.put("mode", "full", "training_method")
    else:
        recipe.choose("peft_type", "mode", {name: name for name in ("lora", "loha", "lokr")}, "lora")
        is_lokr = recipe.settings.get("mode") == "lokr"
        recipe.copy("lokr_dim" if is_lokr else "lora_rank", "rank", 16)
        recipe.copy("lora_alpha", "alpha", 1)
        recipe.copy_if_on(initial_lora="lora_model_name", network_dropout="dropout_probability")
        recipe.put("layers", "all", "layer_filter_preset")
        recipe.copy_if_on(dora="lokr_weight_decompose" if is_lokr else "lora_decompose")
        if recipe.settings.get("dora"):
            recipe.require("lokr_dora_on_output" if is_lokr else "lora_decompose_output_axis", False)
        if is_lokr:
            recipe.put("lokr_factor", max(recipe.number("lokr_decompose_factor"), 0), "lokr_decompose_factor")
            recipe.copy_if_on(lokr_full_matrix="lokr_full_matrix", lokr_decompose_both="lokr_decompose_both")
            recipe.require("lokr_use_tucker", False)
    filters = _LAYER_PRESETS.get(recipe.word("layer_filter_preset"), {})
    recipe.copy("layer_filter", "layer_filter", filters.get(recipe.family or "", filters.get("")))
    if recipe.settings.get("layer_filter") == _WITHOUT_REFINERS:
        recipe.put("layer_filter", _LAYER_PRESETS["attn-mlp"]["z_image"], "layer_filter_regex")
    elif recipe.settings.get("layer_filter"):
        recipe.require("layer_filter_regex", False)
    if method != "fine_tune" and recipe.settings.get("layer_filter") != "attentions":
        recipe.put("conv_rank", recipe.settings.get("rank", 16))
    if any(embedding.get("train", True) for embedding in tables(recipe.source.get("additional_embeddings"))):
        recipe.refuse("additional_embeddings")


def _put_resolution(recipe: Translation) -> None:
    written = recipe.word("resolution", "512")
    numbers = whole_numbers(written)
    put_resolutions(recipe, numbers[:1] if "x" in written else numbers, "resolution")
    if "x" in written or not recipe.is_on("aspect_ratio_bucketing", True):
        size = numbers if "x" in written else numbers * 2
        recipe.put("fixed_size", "x".join(map(str, size)), "resolution", "aspect_ratio_bucketing")


def _put_optimizer(recipe: Translation) -> None:
    optimizer = put_optimizer(recipe, "optimizer.optimizer", "adamw")
    prefixes = (f"optimizer_defaults.{recipe.word('optimizer.optimizer').upper()}.", "optimizer.")
    given = {
        key.removeprefix(prefix): value
        for prefix in prefixes
        for key, value in recipe.source.items()
        if key.startswith(prefix) and value is not None
    }
    recipe.ignore("optimizer.*")  # every config holds the fields of all its optimizers
    if optimizer == "came":
        given["eps1"] = given.get("eps", 1e-30)
    elif optimizer == "adafactor" and "eps" in given:
        given["eps"] = (given["eps"], given.get("eps2", 1e-3))
    if optimizer == "came":
        beta_names = ["beta1", "beta2", "beta3"]
    else:
        beta_names = ["beta1", "beta2"]
    if betas := [given[name] for name in beta_names if name in given]:
        given["betas"] = betas
    known = [*OPTIMIZERS[optimizer].options.split(), "weight_decay"]
    for name in (name for name in _OPTIMIZER_EXTRAS if name not in known):
        recipe.require(f"optimizer.{name}", False)
    arguments = {name: value for name, value in given.items() if name in known}
    if optimizer == "adamw8bit":
        recipe.require("optimizer.percentile_clipping", 100)
    names = [*arguments, *_FOLDED_ARGUMENTS.get(optimizer, ())]
    if "betas" in arguments:
        names += ["beta1", "beta2"]
    keys = [prefix + name for prefix in prefixes for name in names if prefix + name in recipe.source]
    put_optimizer_arguments(recipe, optimizer, arguments, *keys)
    recipe.put("max_grad_norm", recipe.source.get("clip_grad_norm", 1) or 0, "clip_grad_norm")
    recipe.take("clip_grad_norm")
    if given.get("fused_back_pass") and recipe.settings.get("mode") == "full":
        for prefix in prefixes:
            recipe.take(prefix + "fused_back_pass")
        recipe.put("fused_backward", True, "optimizer.fused_back_pass")
    if recipe.word("ema", "off") != "off":
        interval = max(recipe.number("ema_update_step_interval", 5), 1)
        recipe.put("ema_decay", round(abs(recipe.number("ema_decay", 0.999)) ** (1 / interval), 5), "ema", "ema_decay")


def _put_text_encoders(recipe: Translation) -> None:
    if recipe.is_flow and recipe.family != "flux":  # it trains none of theirs, whatever the file says
        return
    if recipe.family in ("sdxl", "flux"):
        encoders = ["text_encoder", "text_encoder_2"]
    else:
        encoders = ["text_encoder"]
    if recipe.family == "flux":
        for encoder in encoders:
            recipe.require(f"{encoder}.include", True)
    trained = [encoder for encoder in encoders if recipe.is_on(f"{encoder}.train", True)]
    recipe.put("train_text_encoder", bool(trained), *(f"{encoder}.train" for encoder in trained or encoders))
    if trained and trained != encoders:
        recipe.refuse("text_encoder_2.train")
    if not recipe.is_flow:
        usual = 1 if recipe.family == "sd15" else 2
        recipe.put("clip_skip", usual + recipe.number("text_encoder_layer_skip"), "text_encoder_layer_skip")
        recipe.require("text_encoder_2_layer_skip", recipe.number("text_encoder_layer_skip"))
        recipe.put("max_tokens", 75)
        recipe.put("truncate", "hard")
    if not trained:
        return
    first = trained[0]
    rate = recipe.number(f"{first}.learning_rate", recipe.number("learning_rate", 3e-6))
    if rate != recipe.settings.get("learning_rate"):
        recipe.put("text_encoder_lr", rate, f"{first}.learning_rate")
    for other in trained[1:]:
        if recipe.number(f"{other}.learning_rate", recipe.number("learning_rate", 3e-6)) != rate:
            recipe.refuse(f"{other}.learning_rate")
        if _stop(recipe, other) != _stop(recipe, first):
            recipe.refuse(f"{other}.stop_training_after")
    names = {"epoch": "text_encoder_epochs", "step": "text_encoder_steps"}
    if (unit := recipe.word(f"{first}.stop_training_after_unit", "epoch")) in names:
        recipe.copy(f"{first}.stop_training_after", names[unit], 30)
    elif unit != "never":
        recipe.refuse(f"{first}.stop_training_after_unit")


def _stop(recipe: Translation, encoder: str) -> tuple[str, float]:
    unit = recipe.word(f"{encoder}.stop_training_after_unit", "epoch")
    if unit == "never":
        return unit, 0
    return unit, recipe.number(f"{encoder}.stop_training_after", 30)


def _put_token_limit(recipe: Translation) -> None:
    if recipe.family not in _LENGTHS:
        return
    key, usual, tokenizer = _LENGTHS[recipe.family]
    length = recipe.number(key, _WHOLE_LENGTH if key in recipe.source else usual)  # null is the tokenizer's own
    if length > _WHOLE_LENGTH:
        recipe.refuse(key)
    elif length < _WHOLE_LENGTH:
        recipe.put("max_tokens", TOKEN_LIMITS[tokenizer].most - _WHOLE_LENGTH + length, key)
        recipe.put("tokenizer", tokenizer, key)
        recipe.put("truncate", "hard", key)


def _put_schedule(recipe: Translation) -> None:
    recipe.choose("learning_rate_scheduler", "schedule", _SCHEDULES)
    warmup = recipe.number("learning_rate_warmup_steps", 200)
    if 0 < warmup <= 1:
        recipe.put("warmup_share", warmup, "learning_rate_warmup_steps")
    else:  # it counts batches
        recipe.put("warmup_steps", warmup // recipe.settings.get("accumulation", 1), "learning_rate_warmup_steps")
    recipe.copy_if_on(schedule_cycles="learning_rate_cycles", schedule_floor="learning_rate_min_factor")


def _put_loss(recipe: Translation) -> None:
    recipe.require("mse_strength", 1)
    weighting = recipe.word("loss_weight_fn", "constant")
    if weighting == "min_snr_gamma":
        recipe.copy("loss_weight_strength", "min_snr_gamma", 5)
    elif weighting == "debiased_estimation":
        recipe.put("debiased_estimation", True, "loss_weight_fn")
    elif weighting != "constant":
        recipe.refuse("loss_weight_fn")
    recipe.copy_if_on(noise_offset="offset_noise_weight", input_perturbation="perturbation_noise_weight")
    if recipe.is_on("force_v_prediction") or recipe.is_on("rescale_noise_scheduler_to_zero_terminal_snr"):
        recipe.put("prediction", "v_prediction", "force_v_prediction")
        recipe.copy_if_on(zero_terminal_snr="rescale_noise_scheduler_to_zero_terminal_snr")
    if recipe.is_on("force_epsilon_prediction"):
        recipe.put("prediction", "epsilon", "force_epsilon_prediction")
    if recipe.is_on("masked_training"):
        recipe.put("masked_loss", True, "masked_training")
        recipe.copy("unmasked_weight", "unmasked_weight", 0.1)
        recipe.copy("unmasked_probability", "unmasked_probability", 0.1)
        recipe.copy_if_on(normalise_masks="normalize_masked_area_loss")


def _put_timesteps(recipe: Translation) -> None:
    for name, key, usual in (("min_timestep", "min_noising_strength", 0), ("max_timestep", "max_noising_strength", 1)):
        if (share := recipe.number(key, usual)) != usual:
            recipe.put(name, round(1000 * share), key)
    if not recipe.is_flow:
        recipe.require("timestep_distribution", "uniform")
        recipe.require("timestep_shift", 1)
        return
    recipe.choose(
        "timestep_distribution", "timestep_sampling", {"uniform": "uniform", "logit_normal": "sigmoid"}, "uniform"
    )
    if weight := recipe.number("noising_weight"):
        recipe.put("sigmoid_scale", weight + 1, "noising_weight")
    if not recipe.is_on("dynamic_timestep_shifting"):
        recipe.copy("timestep_shift", "timestep_shift", 1)
    elif recipe.family not in ("flux", "flux2", "krea2"):
        recipe.refuse("dynamic_timestep_shifting")


def _put_concepts(recipe: Translation) -> None:
    path = recipe.path
    concepts = tables(recipe.take("concepts"))
    if not concepts and (named := recipe.take("concept_file_name")):
        if not (found := recipe.find(named, (".json",))):
            recipe.refuse("concept_file_name")
            return
        path = found
        concepts = as_concepts(str(path), read_text(path))
    trained = trained_concepts(concepts)
    put_folders(recipe, list(map(concept_subset, trained)), str(path), "concepts")
    if any(concept.get("enabled", True) and concept.get("type") == "PRIOR_PREDICTION" for concept in concepts):
        recipe.refuse("concepts.type")
    for concept in trained:
        recipe.refuse(*(f"concepts.{key}" for key in _unfollowed(flattened(concept))))


def _unfollowed(concept: dict[str, Any]) -> list[str]:
    """A cached crop is jittered only once, which matters as little as a seed."""
    usual = {"balancing_strategy": "REPEATS", "text.prompt_source": "sample"}
    if concept.get("text.tag_dropout_enable"):
        usual |= {"text.tag_dropout_special_tags_mode": "NONE"}
    keys = [key for key, value in usual.items() if concept.get(key, value) != value]
    if concept.get("text.tag_dropout_enable") and concept.get("text.tag_dropout_mode") != "RANDOM":
        keys.append("text.tag_dropout_mode")
    if concept.get("image.enable_crop_jitter", True) and concept.get("image_variations", 1) != 1:
        keys.append("image.enable_crop_jitter")
    patterns = _CONCEPT_SWITCHES.split()
    return keys + [key for key in concept if concept[key] and any(fnmatchcase(key, pattern) for pattern in patterns)]


def _put_outputs(recipe: Translation) -> None:
    recipe.choose("output_dtype", "save_precision", PRECISIONS)
    for ours, key in (("save_every", "save_every"), ("sample_every", "sample_after")):
        if name := {"step": ours, "epoch": f"{ours}_epochs"}.get(recipe.word(f"{key}_unit")):
            recipe.copy_if_on(**{name: key})
    recipe.ignore("save_every*")
    fields = ("prompt", "width", "height", "seed", "diffusion_steps", "cfg_scale", "negative_prompt")
    shown = (
        sample for sample in tables(recipe.take("samples")) if sample.get("enabled", True) and sample.get("prompt")
    )
    put_prompts(recipe, [prompt_line(SamplePrompt._make(map(sample.get, fields))) for sample in shown], "samples")
