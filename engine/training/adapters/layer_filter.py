"""Choosing layers by parts of their names: `attn1, attn2, not down_blocks`."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from ...errors import TagloomError


def filtered(names: Mapping[str, str], layer_filter: str | None) -> list[str]:
    """The keys that pass. A layer is known by its key and by its value. Dots and underscores count alike."""
    words = [word.strip() for word in (layer_filter or "").split(",") if word.strip()]
    wanted = [word for word in words if not word.startswith("not ")]
    unwanted = [word.removeprefix("not ").strip() for word in words if word not in wanted]
    passing = [key for key in names if not wanted or _has_any(wanted, key, names[key])]
    passing = [key for key in passing if not _has_any(unwanted, key, names[key])]
    if words and not passing:
        raise TagloomError(
            "layer_filter leaves no layer to train", f"Use parts of names like {next(iter(names.values()))}."
        )
    return passing


def _has_any(words: list[str], *names: str) -> bool:
    return any(fnmatchcase(name.replace(".", "_"), f"*{word.replace('.', '_')}*") for word in words for name in names)
