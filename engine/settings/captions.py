"""The settings of datasets and of the recipe's steps."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import TagloomError
from ..files import DEFAULT_ENCODING
from .definition import G, Group, schema, setting
from .tokenizers import DEFAULT_TOKENIZER, T5_TOKENS, TOKEN_LIMITS


@dataclass(frozen=True)
class DatasetSettings(Group):
    data: str | None = setting(
        None, "A folder of images and captions, a kohya dataset TOML, or a JSON, JSONL or CSV list."
    )
    caption_encoding: str = setting(DEFAULT_ENCODING, "The encoding of caption files that are not Unicode.")
    caption_separator: str | None = setting(
        None, "What separates tags in caption files, in place of commas. It may be a space.", takes_spaces=True
    )
    skip_bad_files: bool = setting(False, "Leave out images that are broken or have a broken caption.")
    regularisation_data: str | None = setting(
        None, "A second dataset that shows the class without your subject. It is drawn as often as the first."
    )
    regularisation_weight: float = setting(1.0, "How much a regularisation image counts.", 0, 1000)
    keep_sentences: bool = setting(True, "Keep sentences whole and in place. Turned off, every comma separates tags.")
    caption_extension: str | None = setting(None, "The ending of a folder's caption files. Default: .txt or .caption.")
    balance_folders: bool = setting(False, "Repeat the images of small folders, so that each folder is seen as often.")
    repeats: float = setting(
        1.0,
        "How often each image is seen in an epoch, where its folder or its dataset config does not say.",
        0.01,
        10_000,
    )

    @property
    def caption_suffixes(self) -> tuple[str, ...]:
        return suffixes_of(self.caption_extension)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[\w.-]{0,40}", (self.caption_extension or "").strip()):
            raise TagloomError("caption_extension takes only the ending of a file's name, such as .tags")
        try:
            b"a".decode(self.caption_encoding, "replace")
        except (LookupError, ValueError):
            raise TagloomError(
                f"caption_encoding cannot be '{self.caption_encoding}'. Use a name such as gbk or shift_jis."
            ) from None
        object.__setattr__(self, "caption_encoding", codecs.lookup(self.caption_encoding).name)


def suffixes_of(extension: str | None) -> tuple[str, ...]:
    """Of caption files, for an extension such as txt, .tags or _tags.txt."""
    if not (ending := (extension or "").strip().lower()):
        return (".txt", ".caption")
    dotted = ending if "." in ending else f".{ending}"
    return tuple(dict.fromkeys([dotted, ending, "." + ending.lstrip(".")]))


@dataclass(frozen=True)
class SeedSettings(Group):
    seed: int = setting(0, "Decides tag orders, batches and noise. The same seed gives the same run.", 0, 2**53 - 1)


@dataclass(frozen=True)
class VariantSettings(Group):
    one_line: bool = setting(False, "Draw one line of a caption file each time, in place of all lines.")
    wildcards: bool = setting(False, "Draw one of the choices in {a|b} each time.")


@dataclass(frozen=True)
class RuleSettings(Group):
    trigger: str | None = setting(None, "A word or phrase to put first in every caption, or in place of [trigger].")
    remove_tags: str | None = setting(
        None, "Tags to leave out, such as: watermark, * username. The star matches any text."
    )
    rename_tags: str | None = setting(None, "Tags to rename, such as: 1girl -> woman, * smile -> smile.")
    tag_weights: str | None = setting(None, "Weights for the shuffle, such as: smile: 2, * background: 0.3.")
    underscores_to_spaces: bool = setting(False, "Teach long_hair as long hair. Emoticons and score_9 stay.")


@dataclass(frozen=True)
class TagDropoutSettings(Group):
    tag_dropout: float = setting(0.0, "The chance of leaving out each tag. The main prompt and kept tags stay.", 0, 1)


@dataclass(frozen=True)
class CaptionDropoutSettings(Group):
    caption_dropout: float = setting(0.0, "The chance of training an image with an empty caption.", 0, 1)


@dataclass(frozen=True)
class ShuffleSettings(Group):
    shuffle_tags: bool = setting(None, "Put the tags in a new random order in every epoch. Default: on in a preset.")
    keep_tags: int = setting(0, "How many tags after the main prompt stay in place.", 0, 2000)
    weighted_shuffle: bool = setting(True, "Order the tags of YAML captions by weight, anew in every epoch.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shuffle_tags", bool(self.shuffle_tags))

    @classmethod
    def pick(cls: type[G], values: Mapping[str, Any]) -> G:
        is_open = schema(ShuffleSettings)["shuffle_tags"].parse(values.get("shuffle_tags")) is None
        if is_open and values.get("preset", "none") != "none":
            values = {**values, "shuffle_tags": True}
        return super().pick(values)


@dataclass(frozen=True)
class LimitSettings(Group):
    max_tokens: int | None = setting(
        None,
        "The token limit. SD takes up to 75, or 150, 225 or 300. Default: what the longest caption needs.",
        1,
        T5_TOKENS,
    )
    truncate: str = setting(
        "whole_tags",
        "How to cut a caption that is too long: between two tags, or hard at the limit.",
        choices=("whole_tags", "hard"),
    )
    balanced_order: bool = setting(False, "Let the tags of too long a caption take turns, so that each is soon seen.")
    tokenizer: str | None = setting(
        None,
        "What counts tokens: clip for SD, t5 for FLUX.1 and Anima, qwen for the rest. Default: the model's, or clip.",
        choices=TOKEN_LIMITS.keys(),
    )

    @property
    def counter(self) -> str:
        return self.tokenizer or DEFAULT_TOKENIZER

    @property
    def chunk(self) -> int:
        """The tokens that the text encoder reads at once."""
        return TOKEN_LIMITS[self.counter].chunk

    @property
    def room(self) -> int:
        """The limit. It is checked only here, since a node may set it before the model is known."""
        room = self.max_tokens or self.chunk
        if room > self.chunk and (room % self.chunk or room > self.most):
            if self.chunk == self.most:
                raise TagloomError(f"max_tokens cannot be '{room}'. Use 1 to {self.most}.")
            raise TagloomError(f"max_tokens cannot be '{room}'. Use 1 to 75, or 150, 225 or 300, or the tokenizer t5.")
        return room

    @property
    def most(self) -> int:
        return TOKEN_LIMITS[self.counter].most


RECIPE_GROUPS = (
    SeedSettings,
    VariantSettings,
    RuleSettings,
    TagDropoutSettings,
    ShuffleSettings,
    LimitSettings,
    CaptionDropoutSettings,
)
CAPTION_GROUPS = (DatasetSettings, *RECIPE_GROUPS)
