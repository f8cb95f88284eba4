"""The settings that Tagloom wrote into a trained file."""

import json

from ..errors import TagloomError
from ..settings import SETTINGS
from ..settings.published import METADATA_KEY, TRAINING_COMMENT, is_published
from .translation import Translation


def is_from_tagloom(recipe: Translation) -> bool:
    """Its earlier files hold only kohya's keys. Where they are silent, Tagloom's defaults held and not kohya's."""
    return recipe.source.get("training_comment") == TRAINING_COMMENT


def put_own_settings(recipe: Translation) -> None:
    """Any other name stays unread, so a file from a stranger cannot choose a path."""
    try:
        stored = json.loads(recipe.source[METADATA_KEY])
    except (TypeError, ValueError, RecursionError):
        stored = None
    if not (stored and isinstance(stored, dict)):
        raise TagloomError("the settings in it are damaged", "Use another copy of the file.")
    usual = [name for name in stored if is_published(name) and stored[name] == SETTINGS[name].default]
    recipe.source = {name: value for name, value in stored.items() if name not in usual}
    for name in filter(is_published, SETTINGS):
        recipe.copy(name, name)
