"""ai-toolkit's job file, with its defaults."""

import math
from typing import Any

from ..dataset.formats.concepts import is_on, table, tables, toolkit_process, toolkit_subset
from ..settings.optimizers import OPTIMIZERS
from ..settings.prompts import SamplePrompt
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
    training_folder device performance_log_every sqlite_db_path logging.* save.* sample.* model.quantize* model.qtype*
    model.low_vram model.layer_offloading* model.compile train.dtype train.gradient_checkpointing train.xformers
    train.sdp train.attention_backend train.*_sample train.disable_sampling train.cache_text_embeddings
    train.unload_text_encoder train.noise_scheduler train.timestep_type train.ema_config.ema_decay
    train.diff_output_preservation_* network.lokr_* train.switch_boundary_every train.optimizer_params.*
    network.conv_alpha train.text_encoder_lr train.unet_lr
"""
_FAMILIES = {"sd1": "sd15", "sd15": "sd15", "sd2": "sd2", "sdxl": "sdxl", "flux": "flux", "anima": "anima"}
_FAMILIES |= {"zimage": "z_image", "flux2_klein_4b": "flux2", "flux2_klein_9b": "flux2", "krea2": "krea2"}
_SCHEDULES = {name: name for name in ("constant", "cosine")}
_TIMESTEPS = {"sigmoid": "sigmoid", "linear": "uniform", "weighted": "weighted"}
_BLOCKS = {"z_image": "layers", "krea2": "blocks"}  # the others' are transformer_blocks
_WITH_OTHER_LAYER_NAMES = ("flux2", "krea2")
_DATASET_KEYS = (
    *(
        "folder_path",
        "dataset_path",
        "num_repeats",
        "loss_multiplier",
        "is_reg",
        "flip_x",
        "shuffle_tokens",
        "keep_tokens",
    ),
    *("caption_dropout_rate", "token_dropout_rate", "caption_ext", "default_caption", "resolution", "mask_min_value"),
    *("shrink_video_to_frames", "do_i2v", "fps", "buckets"),
)


def translate_ai_toolkit(recipe: Translation) -> None:
    process = toolkit_process(recipe.source)
    recipe.source = flattened(process)
    recipe.ignore(_NO_EFFECT)
    recipe.require("type", "sd_trainer", "ui_trainer", "diffusion_trainer")
    recipe.family = _family(recipe)
    _put_network(recipe)
    recipe.copy("model.name_or_path", "model")
    recipe.copy_if_on(vae_file="model.vae_path", trigger="trigger_word", seed="training_seed")
    if recipe.is_on("model.is_v_pred"):
        recipe.put("prediction", "v_prediction", "model.is_v_pred")
    _put_training(recipe, table(table(process.get("train")).get("optimizer_params")))
    _put_datasets(recipe, tables(recipe.take("datasets")))
    recipe.choose("save.dtype", "save_precision", PRECISIONS)
    _put_steps(recipe, "save_every", "save.save_every")
    if not recipe.is_on("train.disable_sampling"):
        _put_samples(recipe)


def _family(recipe: Translation) -> str:
    flags = {"model.is_flux": "flux", "model.is_xl": "sdxl", "model.is_v2": "sd2"}
    flagged = [kind for key, kind in flags.items() if recipe.is_on(key)]
    if (kind := recipe.word("model.arch", next(iter(flagged), "sd1"))) not in _FAMILIES:
        recipe.refuse("model.arch")
    return _FAMILIES.get(kind, "flux")


def _put_network(recipe: Translation) -> None:
    if not any(key.startswith("network.") for key in recipe.source):
        recipe.put("mode", "full")
        return
    recipe.choose("network.type", "mode", {"lora": "lora", "locon": "lora", "lokr": "lokr"}, "lora")
    recipe.copy("network.linear", "rank", recipe.take("network.rank", 4))
    recipe.copy("network.linear_alpha", "alpha", recipe.take("network.alpha", 1))
    recipe.copy_if_on(conv_rank="network.conv", network_dropout="network.dropout")
    recipe.copy("network.conv_alpha", "conv_alpha", recipe.settings.get("conv_rank"))
    if recipe.settings.get("mode") == "lokr":
        recipe.copy("network.lokr_full_rank", "lokr_full_matrix", True)
        recipe.put("lokr_factor", max(recipe.number("network.lokr_factor"), 0), "network.lokr_factor")
    if recipe.is_flow:  # its files there have no alpha
        recipe.put("alpha", recipe.settings.get("rank"), "network.linear_alpha")
    _put_layer_filter(recipe)


def _put_layer_filter(recipe: Translation) -> None:
    keys = [f"network.network_kwargs.{kind}_if_contains" for kind in ("only", "ignore")]
    wanted, unwanted = ([word.removeprefix("transformer.") for word in _listed(recipe.take(key))] for key in keys)
    if recipe.family in _WITH_OTHER_LAYER_NAMES:
        recipe.refuse(*filter(recipe.is_on, keys))
        wanted = []
        unwanted = []
    if recipe.is_flow and recipe.is_on("network.transformer_only", True):
        if wanted and recipe.family == "z_image":  # the refiners' layers are named like the blocks'
            unwanted.append("refiner")
        wanted = wanted or [_BLOCKS.get(str(recipe.family), "transformer_blocks")]
    recipe.ignore("network.transformer_only")
    words = [*wanted, *(f"not {word}" for word in unwanted)]
    recipe.put("layer_filter", ", ".join(words))
    if recipe.is_flow:
        recipe.put("layers", "all", "network.transformer_only")


def _listed(value: Any) -> list[str]:
    if isinstance(value, list):
        return list(map(str, value))
    return []


def _put_training(recipe: Translation, optimizer_arguments: dict[str, Any]) -> None:
    optimizer = put_optimizer(recipe, "train.optimizer", "adamw")
    usual = {} if optimizer in ("adafactor", "lion") else {"eps": 1e-6}
    keys = [f"train.optimizer_params.{name}" for name in optimizer_arguments]
    put_optimizer_arguments(recipe, optimizer, usual | optimizer_arguments, *keys)
    rate = recipe.number("train.lr", 1e-6)
    finds_rate = OPTIMIZERS[optimizer].finds_rate
    if finds_rate and rate < 0.1:
        rate = 1
    recipe.put("learning_rate", rate, "train.lr")
    _put_steps(recipe, "steps", "train.steps", 1000)
    recipe.put("warmup_steps", 0)
    recipe.choose("train.lr_scheduler", "schedule", _SCHEDULES)
    recipe.require("train.train_unet", True)
    recipe.require("train.content_or_style", "balanced")
    recipe.put("train_text_encoder", recipe.is_on("train.train_text_encoder"), "train.train_text_encoder")
    recipe.choose("train.loss_type", "loss", {"mse": "mse", "mae": "l1"})
    if optimizer == "adafactor":  # it is never clipped there
        recipe.put("max_grad_norm", 0, "train.optimizer")
        recipe.ignore("train.max_grad_norm")
    else:
        recipe.copy("train.max_grad_norm", "max_grad_norm")
    keys = ["train.gradient_accumulation", "train.gradient_accumulation_steps"]
    recipe.put("accumulation", max(recipe.number(key, 1) for key in keys), *keys)
    if recipe.number(keys[1], 1) < 0:  # a step for each epoch
        recipe.refuse(keys[1])
    recipe.copy_if_on(batch_size="train.batch_size")
    recipe.copy_if_on(noise_offset="train.noise_offset", min_snr_gamma="train.min_snr_gamma")
    if recipe.is_on("train.ema_config.use_ema"):
        recipe.copy("train.ema_config.ema_decay", "ema_decay", 0.999)
    if recipe.family != "flux":  # only FLUX has that embedding
        recipe.ignore("train.bypass_guidance_embedding")
    if recipe.is_flow:
        recipe.require("train.noise_scheduler", "flowmatch")
        recipe.choose("train.timestep_type", "timestep_sampling", _TIMESTEPS, "sigmoid")
        recipe.put("timestep_shift", 1)
    else:
        recipe.require("train.noise_scheduler", "ddpm", "ddim")
        recipe.put("max_tokens", 75)
        recipe.put("truncate", "hard")


def _put_steps(recipe: Translation, name: str, key: str, default: int = 0) -> None:
    """With gradient_accumulation_steps it counts batches. With gradient_accumulation it counts as Tagloom does."""
    batches = max(recipe.number("train.gradient_accumulation_steps", 1), 1)
    if (count := recipe.number(key, default)) or default:
        recipe.put(name, math.ceil(count / batches), key)


def _put_datasets(recipe: Translation, datasets: list[dict[str, Any]]) -> None:
    put_folders(recipe, list(map(toolkit_subset, datasets)), str(recipe.path), "datasets")
    _heed_text_cache(recipe, datasets)
    if any(not is_on(dataset.get("buckets", True)) for dataset in datasets):
        recipe.refuse("datasets.buckets")
    resolutions = [whole_numbers(dataset.get("resolution") or 512) for dataset in datasets]
    if resolutions:
        put_resolutions(recipe, resolutions[0], "datasets")
        recipe.put("upscale", False)
    if resolutions != resolutions[:1] * len(resolutions):
        recipe.refuse("datasets.resolution")
    for key, value in (item for dataset in datasets for item in dataset.items()):
        is_neutral = key in ("network_weight", "num_frames") and str(value) in ("1", "1.0")
        if is_on(value) and not (key in _DATASET_KEYS or key.startswith("cache_") or is_neutral):
            recipe.refuse(f"datasets.{key}")


def _heed_text_cache(recipe: Translation, datasets: list[dict[str, Any]]) -> None:
    """Cached captions stay as they are. With neither a cache nor an encoder, it trains on the trigger alone."""
    key = "train.cache_text_embeddings"
    is_cached = is_on(recipe.source.get(key)) or any(is_on(one.get("cache_text_embeddings")) for one in datasets)
    if not is_cached:
        recipe.require("train.unload_text_encoder", False)
        return
    if not any(is_on(one.get(name)) for one in datasets for name in ("shuffle_tokens", "token_dropout_rate")):
        return
    recipe.take(key)
    if "tag_dropout" in recipe.settings:
        recipe.put("shuffle_tags", False, key)
        recipe.put("tag_dropout", 0, key)
    else:  # the folders are read from the job's file, each with its own options
        recipe.refuse(key)


def _put_samples(recipe: Translation) -> None:
    texts = _listed(recipe.take("sample.prompts")) or [
        s.get("prompt", "") for s in tables(recipe.take("sample.samples"))
    ]
    shared = SamplePrompt._make(
        recipe.take(f"sample.{key}") for key in ("", "width", "height", "seed", "sample_steps", "guidance_scale", "neg")
    )
    trigger = recipe.settings.get("trigger") or ""
    lines = []
    for text in texts:
        words, dashes, own_options = str(text).replace("[trigger]", trigger).partition(" --")
        lines.append(prompt_line(shared._replace(text=words)) + dashes + own_options)  # the later option wins
    put_prompts(recipe, lines, "sample.prompts")
    if texts:
        _put_steps(recipe, "sample_every", "sample.sample_every")
