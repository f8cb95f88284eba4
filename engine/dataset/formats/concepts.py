"""OneTrainer's concepts and ai-toolkit's datasets, as the subsets of a kohya dataset config."""

from typing import Any

from ...errors import TagloomError
from .lists import parse_json

Subset = dict[str, Any]


def is_on(value: Any) -> bool:
    """As any of the trainers writes it, in text too."""
    return bool(value) and str(value).strip().lower() not in ("", "0", "0.0", "false", "none", "null", "no", "off")


def tables(value: Any) -> list[dict[str, Any]]:
    """The mappings in a list."""
    if isinstance(value, list):
        return [item for item in value if isinstance(item, dict)]
    return []


def table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_concepts(path: str, text: str) -> list[dict[str, Any]]:
    """Those in OneTrainer's config or in its file of concepts. Other JSON has none."""
    if '"include_subdirectories"' not in text and '"concepts"' not in text and '"balancing"' not in text:
        return []
    content = parse_json(path, text, numbers_as_text=False)
    if isinstance(content, dict):
        content = content.get("concepts")
    concepts = tables(content)
    return [concept for concept in concepts if "path" in concept]


def trained_concepts(concepts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [c for c in concepts if c.get("enabled", True) and c.get("path") and c.get("type", "STANDARD") == "STANDARD"]


def concept_subset(concept: dict[str, Any]) -> Subset:
    text = table(concept.get("text"))
    is_repeated = concept.get("balancing_strategy", "REPEATS") == "REPEATS"
    return {
        "image_dir": concept["path"],
        "include_subdirectories": concept.get("include_subdirectories", False),
        "num_repeats": concept.get("balancing", concept.get("repeats", 1)) if is_repeated else 1,
        "loss_weight": concept.get("loss_weight", 1),
        "flip_aug": table(concept.get("image")).get("enable_random_flip", False),
        "shuffle_caption": text.get("enable_tag_shuffling", False),
        "keep_tokens": text.get("keep_tags_count", 1),
        "caption_tag_dropout_rate": text.get("tag_dropout_probability", 0) if text.get("tag_dropout_enable") else 0,
        "caption_separator": text.get("tag_delimiter", ","),
    }


def toolkit_process(content: dict[str, Any]) -> dict[str, Any]:
    """The first of an ai-toolkit job's, or nothing."""
    return next(iter(tables(table(content.get("config")).get("process"))), {})


def toolkit_subset(dataset: dict[str, Any]) -> Subset:
    if not (folder := dataset.get("folder_path") or dataset.get("dataset_path")):
        raise TagloomError("a dataset has no folder_path", "Add one.")
    return {
        "image_dir": folder,
        "include_subdirectories": True,
        "num_repeats": dataset.get("num_repeats") or 1,
        "loss_weight": dataset.get("loss_multiplier") or 1,
        "is_reg": is_on(dataset.get("is_reg")),
        "flip_aug": is_on(dataset.get("flip_x")),
        "shuffle_caption": is_on(dataset.get("shuffle_tokens")),
        "keep_tokens": dataset.get("keep_tokens") or 0,
        "caption_dropout_rate": dataset.get("caption_dropout_rate") or 0,
        "caption_tag_dropout_rate": dataset.get("token_dropout_rate") or 0,
        "caption_extension": dataset.get("caption_ext") or "txt",
        "class_tokens": dataset.get("default_caption") or "",
    }
