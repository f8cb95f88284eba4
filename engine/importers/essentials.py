"""The mode, rank, rate and length are never left to a default while a key that was not read may hold them."""

import re
from typing import Any

from ..dataset.formats.concepts import is_on
from ..errors import TagloomError
from .translation import Translation, flattened

_RANK = r"(lora|network|linear|adapter)?(rank|dim|rankdim)"
_LENGTH = r"(max|num|total|target|n)?(train|training)?(epochs?|steps|iterations)"
# By setting: the word for it, and the names that it goes by, in small letters and without punctuation.
_NAMES = {
    "mode": (
        "mode",
        r"(lora|network|adapter|peft|train|training)?(algo|mode|method)|(lora|network|adapter|peft|training)type",
    ),
    "rank": ("rank", _RANK),
    "learning_rate": ("learning rate", r"(unet|dit|base|max)?(lr|learningrate)"),
    "steps": ("length", _LENGTH),
    "epochs": ("length", _LENGTH),
}
_OF_ADAPTERS = rf"{_RANK}|(use|is)?(lora|lycoris)(alpha)?|network(module|alpha)"


def check_essentials(recipe: Translation) -> None:
    unread = flattened({key: recipe.source[key] for key in recipe.unread_keys()})
    for name, (word, pattern) in _NAMES.items():
        for key in _matching(dict.fromkeys(recipe.not_numbers, True), pattern):
            cause = f"its {word}, {recipe.spellings.get(key, key)}, is '{str(recipe.source[key])[:40]}'"
            raise TagloomError(cause, "Write a number there, like 16 or 0.0001.")
        if name not in recipe.settings or recipe.is_written(name):
            continue
        doubtful = _matching(unread, pattern)
        if name == "mode" and recipe.settings[name] == "full":
            doubtful += _matching(flattened(recipe.source), _OF_ADAPTERS)
        if doubtful:
            cause = f"Tagloom finds no {word} in this recipe of {recipe.trainer}, and cannot read '{doubtful[0]}'"
            raise TagloomError(cause, f"Write the {word} under the name that {recipe.trainer} has for it.")


def refuse_missing_essentials(recipe: Translation) -> None:
    """For front ends that fill in their own values, so that the defaults of sd-scripts never applied."""
    for keys in (("network_dim",), ("unet_lr", "learning_rate"), ("max_train_epochs", "max_train_steps", "epoch")):
        if all(str(recipe.source.get(key)).strip() in ("", "None") for key in keys):
            recipe.refuse(keys[0])


def _matching(values: dict[str, Any], pattern: str) -> list[str]:
    found = []
    for key, value in sorted(values.items()):
        bare = re.sub(r"[\W_]", "", key.rpartition(".")[2].lower())
        if is_on(value) and re.fullmatch(pattern, bare):
            found.append(key)
    return found
