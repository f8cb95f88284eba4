"""The settings of tagging and of editing many captions. They change files, and are no part of a run."""

from dataclasses import dataclass

from .definition import Group, setting

TAGGERS = tuple(
    f"SmilingWolf/wd-{kind}-tagger-v3" for kind in ("eva02-large", "vit-large", "swinv2", "convnext", "vit")
)


@dataclass(frozen=True)
class EditSettings(Group):
    add_tags: str | None = setting(None, "Tags to add, such as: outdoors, smile")
    remove_tags: str | None = setting(None, "Tags to remove, such as: watermark, * username")
    rename_tags: str | None = setting(None, "Tags to rename, such as: blu eyes -> blue eyes")
    trigger: str | None = setting(None, "A word to write first in each caption.")


@dataclass(frozen=True)
class ChoiceSettings(Group):
    with_tag: str | None = setting(None, "Only images with all of these tags.")
    without_tag: str | None = setting(None, "Only images with none of these tags.")
    folder: str | None = setting(None, "Only the images in this subfolder.")


@dataclass(frozen=True)
class TaggerSettings(Group):
    tagger: str = setting(TAGGERS[0], "A WD tagger: its Hugging Face name, its folder or its .onnx file.")
    threshold: float = setting(0.35, "How sure it must be of a tag. Lower gives more tags.", 0, 1)
    character_threshold: float = setting(0.75, "How sure it must be of a character's name. 1 names none.", 0, 1)
    existing: str = setting(
        "keep", "What happens to captions that are there already.", choices=("keep", "append", "replace")
    )
    weights: bool = setting(False, "Write YAML with each tag's confidence as its weight, so that sure tags come early.")
