"""Whose file it is, by how many of each trainer's own keys it holds. A key that several share weighs nothing."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from ..dataset.formats.concepts import table, toolkit_process
from ..settings.config import is_setting

TAGLOOM = "Tagloom"
SD_SCRIPTS = "sd-scripts"
KOHYA_SS = "kohya_ss"
MUSUBI = "musubi-tuner"
EASY_SCRIPTS = "LoRA Easy Training Scripts"
CIVITAI = "Civitai's trainer"
ONETRAINER = "OneTrainer"
AI_TOOLKIT = "ai-toolkit"

_KOHYA_SS_KEYS = """
    LoRA_type LyCORIS_preset max_resolution optimizer epoch lr_warmup additional_parameters noise_offset_type *_checkbox
    num_cpu_threads_per_process model_list
"""
_SCRIPT_KEYS = "network_module network_args optimizer_type"
_KOHYA_KEYS = f"""
    {_SCRIPT_KEYS} network_dim network_alpha network_train_* unet_lr learning_rate_te* max_train_* train_batch_size
    pretrained_model_name_or_path train_data_dir dataset_config output_name enable_bucket *_bucket_reso bucket_*
    shuffle_caption keep_tokens max_token_length lr_scheduler lr_scheduler_* lr_warmup* save_model_as cache_latents*
    xformers sdpa discrete_flow_shift dit LoRA_type LyCORIS_preset max_resolution additional_parameters *_checkbox
"""
# Within a section too. The first of equals wins.
_KEYS = {
    SD_SCRIPTS: _KOHYA_KEYS,
    CIVITAI: """
        unetLR textEncoderLR networkDim networkAlpha loraType optimizerType maxTrainEpochs numRepeats targetSteps
        trainBatchSize shuffleCaption keepTokens flipAugmentation lrScheduler* minSnrGamma enableBucket
    """,
    "diffusion-pipe": """
        *micro_batch_size_per_gpu pipeline_stages gradient_clipping activation_checkpointing partition_method adapter
        caching_batch_size steps_per_print checkpoint_every_n_* transformer_path transformer_dtype save_dtype
    """,
    "SimpleTuner": """
        --* model_family model_flavour data_backend_config lycoris_config num_train_epochs checkpoint*_step*
        validation_* checkpoints_total_limit resolution_type tracker_* base_model_precision aspect_bucket_* lora_rank
    """,
    "EveryDream2": "data_root resume_ckpt cond_dropout ckpt_every_n_minutes optimizer_config max_epochs save_ckpt*",
    "the Dreambooth extension": "concepts_list lora_unet_rank lora_txt_rank txt_learning_rate use_lora train_unet",
}
_ONETRAINER_KEYS = """
    __version training_method base_model_name peft_type lora_rank lora_alpha lora_model_name concept_file_name concepts
    workspace_dir output_model_* learning_rate_scheduler learning_rate_warmup_steps train_dtype weight_dtype
    layer_filter_preset aspect_ratio_bucketing latent_caching timestep_distribution unet prior transformer
"""
_MUSUBI_KEYS = "dit dit_* text_encoder1 fp8_llm"
_MUSUBI_NETWORKS = "zimage flux_2 krea2 qwen_image wan framepack hv_1_5 kandinsky hidream_o1 ideogram4"


def trainer_of(content: dict[str, Any], suffix: str) -> str | None:
    if toolkit_process(content):
        return AI_TOOLKIT
    if suffix != ".toml" and all(map(is_setting, content)):
        return TAGLOOM
    sections = [value for value in content.values() if isinstance(value, dict)]
    if any(isinstance(section.get(kind), dict) for section in sections for kind in ("args", "dataset_args")):
        return EASY_SCRIPTS
    flat = dict(content)
    for section in sections:
        flat |= section
    weights = {ONETRAINER: weight(content, _ONETRAINER_KEYS)}
    weights |= {trainer: weight(flat, patterns) for trainer, patterns in _KEYS.items()}
    trainer = max(weights, key=weights.__getitem__)
    if suffix in (".yaml", ".yml") and weights[trainer] <= sum(map(is_setting, content)):
        return TAGLOOM  # with a slip, which its own reader names
    if weights[trainer]:
        return _kohya_dialect(flat, suffix) if trainer == SD_SCRIPTS else trainer
    if suffix == ".json" and 2 * sum(map(is_setting, content)) >= len(content):
        return TAGLOOM
    return None


def is_section(value: Any, trainer: str) -> bool:
    """Whether it holds some of that trainer's settings."""
    keys = table(value)
    return bool(weight(keys, _KEYS.get(trainer, _KOHYA_KEYS)) or any(map(is_setting, keys)))


def weight(keys: Iterable[str], patterns: str) -> int:
    listed = patterns.split()
    return sum(any(fnmatchcase(key, pattern) for pattern in listed) for key in keys)


def _kohya_dialect(flat: dict[str, Any], suffix: str) -> str:
    network = str(flat.get("network_module")).rpartition("networks.lora_")[2]
    if weight(flat, _MUSUBI_KEYS) or network in _MUSUBI_NETWORKS.split():
        return MUSUBI
    if suffix != ".toml" and weight(flat, _KOHYA_SS_KEYS) >= 2 * weight(flat, _SCRIPT_KEYS):
        return KOHYA_SS
    return SD_SCRIPTS
