"""The options of a recipe's folders as settings, so that they hold for other images too."""

from typing import Any

from ..dataset.formats.concepts import Subset, is_on
from ..dataset.formats.kohya import SUBSET_KEYS
from ..dataset.formats.subsets import CONFIG_SUFFIXES, read_subsets
from ..errors import TagloomError
from ..settings import SETTINGS
from .translation import Translation

_SETTINGS = {
    "repeats": "num_repeats",
    "shuffle_tags": "shuffle_caption",
    "keep_tags": "keep_tokens",
    "caption_dropout": "caption_dropout_rate",
    "tag_dropout": "caption_tag_dropout_rate",
    "flip_p": "flip_aug",
    "wildcards": "enable_wildcard",
    "one_line": "enable_wildcard",
    "caption_extension": "caption_extension",
    "caption_separator": "caption_separator",
}
# No setting says these. Each has the value at which it does nothing.
_OF_FOLDERS_ALONE = {
    "caption_prefix": "",
    "caption_suffix": "",
    "secondary_separator": "",
    "keep_tokens_separator": "|||",
    "loss_weight": 1,
    "is_reg": False,
}


def put_folder_options(recipe: Translation) -> None:
    """What they do not agree on stays tied to them."""
    path = recipe.find(recipe.settings.get("data"), CONFIG_SUFFIXES)
    subsets = []
    if path:
        subsets = [_parsed(recipe, subset) for subset in read_subsets(path)]
    subsets = [subset for subset in subsets if subset.get("num_repeats", 1)]
    for name, key in _SETTINGS.items():
        if not any(key in subset for subset in subsets):
            continue
        inherited = recipe.settings.get(name) or SETTINGS[name].default
        values = set()
        for subset in subsets:
            if key not in subset:
                values.add(inherited or None)
            elif not subset.get("is_reg"):
                values.add(_as_setting(key, subset[key]) or None)
        if len(values) > 1:
            recipe.tied_to_data.add(key)
        elif value := next(iter(values), inherited):
            recipe.put(name, value, key)
        elif inherited:
            del recipe.settings[name]
    for key, usual in _OF_FOLDERS_ALONE.items():
        if any(is_on(subset.get(key)) and subset[key] != usual for subset in subsets):
            recipe.tied_to_data.add(key)


def _parsed(recipe: Translation, subset: Subset) -> Subset:
    values = {}
    for key in subset.keys() & SUBSET_KEYS.keys():
        try:
            values[key] = SUBSET_KEYS[key].parse(subset[key])
        except TagloomError:
            recipe.refuse(key)
    return values


def _as_setting(key: str, value: Any) -> Any:
    if key == "flip_aug":
        return 0.5 * value
    if key == "keep_tokens":
        return max(value - 1, 0)
    if key == "caption_extension" and str(value).lower().lstrip(".") in ("txt", "caption"):
        return None
    if key == "caption_separator" and str(value).strip() == ",":
        return None
    return value
