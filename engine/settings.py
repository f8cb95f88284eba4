"""Every setting once. Flags, config files, node inputs, tab widgets and docs/settings.md derive from here."""

import codecs
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

from .errors import TagloomError, suggestion
from .files import DEFAULT_ENCODING, read_text
from .yaml_text import Node, YamlFile, tidy

CHUNK_TOKENS = 75
DEFAULT_STEPS = 1000
_LISTS = ("remove_tags", "rename_tags", "tag_weights")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Setting:
    name: str
    kind: type
    default: Any  # None leaves the choice to Tagloom, as the help says
    help: str
    low: float = 0
    high: float = math.inf
    choices: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return self.name.replace("_", " ").capitalize()

    def parse(self, value: object) -> Any:
        """The value in this setting's type, from text or from a widget."""
        text = str(value).strip()
        word = text.lower()
        if self.default is None and (value is None or not word or (self.kind is not str and word in ("auto", "none"))):
            return None
        if self.kind is bool:
            if word not in _TRUTH:
                raise self._refusal(text, "true or false")
            return _TRUTH[word]
        if self.choices:
            if word.replace("-", "_") not in self.choices:
                raise self._refusal(text, " or ".join(self.choices))
            return word.replace("-", "_")
        return str(value) if self.kind is str else self._number(text)

    def _number(self, text: str) -> float:
        whole = self.kind is int
        # "0,5" has a decimal comma. "1,000" may be one or a thousand, so it is refused.
        decimal = text if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) else text.replace(",", ".")
        try:
            number = float(decimal)
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and self.low <= number <= self.high) or (whole and number % 1):
            span = f"from {self.low} to {self.high}" if self.high < math.inf else f"of {self.low} or more"
            raise self._refusal(text, f"a {'whole ' if whole else ''}number {span}")
        return int(number) if whole else number

    def _refusal(self, text: str, expected: str) -> TagloomError:
        return TagloomError(f"{self.name} cannot be '{text[:40]}'", f"Use {expected}.")


def setting(default: Any, help: str, low: float = 0, high: float = math.inf, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "low": low, "high": high, "choices": choices})


G = TypeVar("G", bound="Group")


@dataclass(frozen=True)
class Group:
    """Settings that belong together. Creating one converts and checks its values."""

    def __post_init__(self) -> None:
        for name, definition in schema(type(self)).items():
            object.__setattr__(self, name, definition.parse(getattr(self, name)))

    @classmethod
    def pick(cls: type[G], values: Mapping[str, Any]) -> G:
        return cls(**{name: values[name] for name in schema(cls) if name in values})


def schema(*groups: type) -> dict[str, Setting]:
    return {
        f.name: Setting(f.name, cast(type, (*get_args(f.type), f.type)[0]), f.default, **f.metadata)
        for group in groups
        for f in fields(group)
    }


@dataclass(frozen=True)
class DatasetSettings(Group):
    data: str | None = setting(
        None, "A folder of images and captions, a kohya dataset TOML, or a JSON, JSONL or CSV list."
    )
    caption_encoding: str = setting(DEFAULT_ENCODING, "The encoding of caption files that are not Unicode.")
    caption_separator: str | None = setting(None, "What separates tags in caption files, in place of commas.")
    skip_bad_files: bool = setting(False, "Leave out images that are broken or have a broken caption.")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            b"a".decode(self.caption_encoding, "replace")
        except (LookupError, ValueError):
            raise TagloomError(
                f"caption_encoding cannot be '{self.caption_encoding}'. Use a name such as gbk or shift_jis."
            ) from None
        object.__setattr__(self, "caption_encoding", codecs.lookup(self.caption_encoding).name)


@dataclass(frozen=True)
class SeedSettings(Group):
    seed: int = setting(0, "Decides tag orders, batches and noise. The same seed gives the same run.", 0, 2**53 - 1)


@dataclass(frozen=True)
class VariantSettings(Group):
    one_line: bool = setting(False, "Draw one line of a caption file each time, in place of all lines.")
    wildcards: bool = setting(False, "Draw one of the choices in {a|b} each time.")


@dataclass(frozen=True)
class RuleSettings(Group):
    trigger: str | None = setting(None, "A word or phrase to put first in every caption.")
    remove_tags: str | None = setting(None, "Tags to leave out, such as: watermark, * username. A * matches any text.")
    rename_tags: str | None = setting(None, "Tags to rename, such as: 1girl -> woman, * smile -> smile.")
    tag_weights: str | None = setting(None, "Weights for the shuffle, such as: smile: 2, * background: 0.3.")
    underscores_to_spaces: bool = setting(False, "Teach long_hair as long hair. Emoticons such as ^_^ stay.")


@dataclass(frozen=True)
class TagDropoutSettings(Group):
    tag_dropout: float = setting(0.0, "The chance of leaving out each tag. The main prompt and kept tags stay.", 0, 1)


@dataclass(frozen=True)
class CaptionDropoutSettings(Group):
    caption_dropout: float = setting(0.0, "The chance of training an image with an empty caption.", 0, 1)


@dataclass(frozen=True)
class ShuffleSettings(Group):
    shuffle_tags: bool = setting(False, "Put the tags in a new random order in every epoch.")
    keep_tags: int = setting(0, "How many tags after the main prompt stay in place.", 0, 2000)
    weighted_shuffle: bool = setting(True, "Order the tags of YAML captions by weight, anew in every epoch.")


@dataclass(frozen=True)
class LimitSettings(Group):
    max_tokens: int = setting(CHUNK_TOKENS, "The token limit: up to 75, or 150, 225 or 300 in chunks of 75.", 1, 300)
    truncate: str = setting(
        "whole_tags",
        "End before the first tag that does not fit, or hard at the limit.",
        choices=("whole_tags", "hard"),
    )
    balanced_order: bool = setting(False, "Let the tags of too long a caption take turns, so that each is soon seen.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens > CHUNK_TOKENS and self.max_tokens % CHUNK_TOKENS:
            raise TagloomError(f"max_tokens cannot be '{self.max_tokens}'. Use 1 to 75, or 150, 225 or 300.")


@dataclass(frozen=True)
class TrainSettings(Group):
    model: str | None = setting(None, "A .safetensors checkpoint, a diffusers folder or a Hugging Face name.")
    mode: str = setting("lora", "Train a small LoRA, or fine-tune the full model.", choices=("lora", "full"))
    steps: int | None = setting(
        None, f"Stop after this many steps. Default: {DEFAULT_STEPS}, unless epochs is set.", 1, 10**9
    )
    epochs: int | None = setting(None, "Stop after this many passes over the images.", 1, 10**6)
    batch_size: int = setting(1, "Images per step.", 1, 4096)
    resolution: int | None = setting(
        None, "Images are scaled to about this size squared. Default: the model's own.", 64, 4096
    )
    learning_rate: float | None = setting(None, "Default: 1e-4 for a LoRA, 5e-6 for a full fine-tune.", 0, 1)
    rank: int = setting(16, "The LoRA's size. Higher holds more detail in a larger file.", 1, 1024)
    alpha: float | None = setting(None, "The LoRA is scaled by alpha / rank. Default: the rank.", 0.001, 4096)
    train_text_encoder: bool = setting(False, "Train the text encoders too.")
    clip_skip: int = setting(1, "Read the text encoder's n-th last layer. SD 2 and SDXL use at least 2.", 1, 12)
    prediction: str = setting(
        "auto",
        "What the model predicts. auto takes it from the checkpoint.",
        choices=("auto", "epsilon", "v_prediction"),
    )
    warmup_steps: int = setting(10, "The learning rate rises over this many steps, then stays constant.", 0, 10**6)
    weight_decay: float = setting(0.01, "AdamW's weight decay.", 0, 1)
    max_grad_norm: float = setting(1.0, "Clip gradients to this length. 0 turns clipping off.", 0, 1000)
    gradient_checkpointing: bool | None = setting(
        None, "Trade speed for memory. Default: on where the card would be too small without it."
    )
    device: str = setting("auto", "auto takes CUDA, else MPS, else the CPU.", choices=("auto", "cuda", "mps", "cpu"))
    precision: str = setting(
        "auto",
        "auto takes bf16 where the card has it, else fp16; fp32 on a CPU.",
        choices=("auto", "bf16", "fp16", "fp32"),
    )
    save_every: int | None = setting(
        None, "Save a model and a state every n steps. Default: a state alone, every 250.", 1, 10**9
    )
    keep_states: int = setting(2, "How many of the latest states to keep for resuming.", 1, 10**6)
    log_captions: bool = setting(False, "Write each trained caption to captions.jsonl in the run folder.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resolution and self.resolution % 8:
            raise TagloomError(f"resolution cannot be '{self.resolution}'. Use a multiple of 8, such as 512 or 1024.")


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
SETTINGS = schema(*CAPTION_GROUPS, TrainSettings)


def read_config(path: Path, known: Mapping[str, Setting]) -> dict[str, Any]:
    file = YamlFile(str(path), tidy(read_text(path)))
    values = {}
    for key, node in file.mapping().items():
        name = key.lower().replace("-", "_")
        if name not in known:
            raise file.error(node.line, f"unknown setting '{key}'", suggestion(name, known))
        if name in _LISTS:
            node = Node(_as_lines(file, key, node), node.line)
        values[name] = file.parse(key, node, known[name].parse) if node.value else known[name].default
    return values


def _as_lines(file: YamlFile, key: str, node: Node) -> str:
    """Tag rules may be written as YAML lists or mappings."""
    if isinstance(node.value, list):
        return "\n".join(_as_lines(file, key, item) for item in node.value)
    if isinstance(node.value, dict):
        link = " -> " if "rename" in key else ": "
        return "\n".join(name + link + file.scalar(key, item) for name, item in node.value.items())
    return node.value
