"""What several trainers write alike: optimizers, sizes, sample prompts and lists of folders."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from ..dataset.formats.concepts import Subset, is_on
from ..errors import TagloomError
from ..files import typed_path
from ..settings.optimizers import OPTIMIZERS, read_arguments
from ..settings.prompts import OPTIONS, SamplePrompt, check_prompts
from ..settings.training_groups import MAX_PROMPTS
from .translation import Translation

PRECISIONS = {
    **dict.fromkeys(("fp16", "float16", "float_16"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16", "bfloat_16"), "bf16"),
    **dict.fromkeys(("fp32", "float", "float32", "float_32"), "fp32"),
}
# Without their packages' names and underscores. Paging and 8-bit moments only save memory.
_OPTIMIZERS = {
    **{name.replace("_", ""): name for name in OPTIMIZERS},
    **dict.fromkeys(("pagedadamw", "pagedadamw32bit"), "adamw"),
    **dict.fromkeys(("lion8bit", "pagedlion8bit"), "lion"),
    "pagedadamw8bit": "adamw8bit",
    "came8bit": "came",
    "schedulefreeadamw": "adamw_schedule_free",
}
_ONLY_FOR_SPEED = ("fused", "foreach", "log_every", "stochastic_rounding", "fused_back_pass", "fsdp_in_use")
# Where Tagloom's defaults are not the library's.
_LIBRARY_DEFAULTS: dict[str, dict[str, Any]] = {
    "prodigy": {"use_bias_correction": False, "safeguard_warmup": False},
    "dadapt_adam": {"decouple": False},
}


def put_optimizer(recipe: Translation, key: str, default: str) -> str:
    """The name is only looked up in our table."""
    written = recipe.word(key, default).rpartition(".")[2].replace("_", "")
    if written not in _OPTIMIZERS:
        recipe.refuse(key)
    optimizer = _OPTIMIZERS.get(written, "adamw")
    recipe.put("optimizer", optimizer, key)
    return optimizer


def put_optimizer_arguments(recipe: Translation, optimizer: str, arguments: Mapping[str, Any], *keys: str) -> None:
    arguments = _LIBRARY_DEFAULTS.get(optimizer, {}) | dict(arguments)
    decay = arguments.pop("weight_decay", 0.01 if optimizer in ("adamw", "adamw8bit") else 0)
    recipe.put("weight_decay", decay, *keys)
    words = []
    for name, value in arguments.items():
        word = re.sub(r"[\s'()\[\]]", "", f"{name}={value}")
        try:
            read_arguments(word, optimizer)
        except TagloomError:
            if name not in _ONLY_FOR_SPEED:
                recipe.refuse(*keys)
        else:
            words.append(word)
    recipe.put("optimizer_args", " ".join(words), *keys)
    for key in keys:
        recipe.take(key)


def whole_numbers(value: Any) -> list[int]:
    return [int(digits) for digits in re.findall(r"(?<![.\d])\d{1,6}", str(value))]


def put_resolutions(recipe: Translation, resolutions: Sequence[int], *keys: str) -> None:
    *others, largest = sorted({side // 8 * 8 for side in resolutions}) or [0]
    recipe.put("resolution", largest, *keys)
    recipe.put("more_resolutions", ", ".join(map(str, others)), *keys)


def put_prompts(recipe: Translation, lines: Sequence[str], key: str) -> None:
    """Samples change no result, so what Tagloom cannot draw is left out."""
    kept = []
    for line in (line.replace("\n", " ").replace(" | ", ", ").strip() for line in lines):
        if line and not line.startswith("#"):
            text, *options = re.split(r"\s(?=--[a-zA-Z]+\s)", line)
            kept.append(" ".join([text, *(option for option in options if _can_draw(recipe, option))]))
    recipe.put("sample_prompts", "\n".join(kept[:MAX_PROMPTS]), key)


def _can_draw(recipe: Translation, option: str) -> bool:
    try:
        check_prompts(option)
    except TagloomError:
        return False
    return not (recipe.family == "flux" and option.startswith("--n "))


def prompt_line(prompt: SamplePrompt) -> str:
    letters = {option.name: letter for letter, option in reversed(OPTIONS.items())}
    values = prompt._asdict()
    options = (f"--{letters[name]} {values[name]}" for name in values if name in letters and is_on(values[name]))
    return " ".join([str(prompt.text), *options])


def put_folders(recipe: Translation, subsets: Sequence[Subset], listed_in: str, key: str) -> None:
    """One plain folder becomes `data`. Several are read from their file, where each keeps its own options."""
    if not subsets:
        return
    first = subsets[0]
    recipe.put("shuffle_tags", first["shuffle_caption"], key)
    if len(subsets) > 1 or not _is_plain(recipe, first):
        recipe.put("data", listed_in, key)
        return
    recipe.put("data", first["image_dir"], key)
    recipe.put("keep_tags", max([1, *whole_numbers(first["keep_tokens"])]) - 1, key)
    recipe.put("flip_p", 0.5 if first["flip_aug"] else 0, key)
    recipe.put("tag_dropout", first["caption_tag_dropout_rate"], key)
    recipe.put("caption_dropout", first.get("caption_dropout_rate", 0), key)
    put_caption_extension(recipe, first.get("caption_extension", ""), key)


def put_caption_extension(recipe: Translation, extension: Any, key: str) -> None:
    if str(extension).lower().lstrip(".") not in ("", "txt", "caption"):
        recipe.put("caption_extension", extension, key)


def _is_plain(recipe: Translation, subset: Subset) -> bool:
    if any(str(subset[name]) not in ("1", "1.0") for name in ("num_repeats", "loss_weight")):
        return False
    if subset.get("class_tokens") or subset.get("caption_separator", ",") != ",":
        return False
    folder = str(subset["image_dir"])
    if subset["include_subdirectories"] or folder.startswith(("//", "\\\\")) or not recipe.may_read(typed_path(folder)):
        return True
    return not any(below for _, below, _ in islice(os.walk(folder), 1))
