"""What a setting is, and how its value is read from text or from a widget."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, cast, get_args

from ..errors import TagloomError

_SPELLINGS = {
    word: spelling
    for spelling in ("LoRA", "DoRA", "EMA", "SNR", "CFG", "CUDA", "LR", "LoKr", "TensorBoard")
    for word in (spelling.lower(), spelling.capitalize())
}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Setting:
    name: str
    kind: type
    default: Any  # None leaves the choice to Tagloom, as the help says
    help: str
    low: float = 0
    high: float = math.inf
    choices: Collection[str] = ()  # the keys of a table stay current as it grows
    takes_spaces: bool = False  # text of spaces alone is a value

    @property
    def label(self) -> str:
        return " ".join(_SPELLINGS.get(word, word) for word in self.name.capitalize().split("_"))

    def parse(self, value: object) -> Any:
        """The value in this setting's type, from text or from a widget."""
        if self.takes_spaces and isinstance(value, str) and value.isspace():
            return value
        text = str(value).strip()
        word = text.lower()
        free_text = self.kind is str and not self.choices
        is_empty = value is None or not word
        says_unset = not free_text and word in ("auto", "none")
        if self.default is None and (is_empty or says_unset):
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
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            decimal = text
        else:
            decimal = text.replace(",", ".")
        if whole and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):  # a thousand in much of Europe
            raise self._refusal(text, "digits alone, such as 1000")
        try:
            number = float(decimal)
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and self.low <= number <= self.high) or (whole and number % 1):
            if self.high < math.inf:
                span = f"from {self.low} to {self.high}"
            else:
                span = f"of {self.low} or more"
            raise self._refusal(text, f"a {'whole ' if whole else ''}number {span}")
        if whole:
            return int(decimal) if decimal.isdecimal() else int(number)  # a float cannot hold every seed
        return number

    def _refusal(self, text: str, expected: str) -> TagloomError:
        return TagloomError(f"{self.name} cannot be '{text[:40]}'", f"Use {expected}.")


def setting(default: Any, help: str, low: float = 0, high: float = math.inf, **details: Any) -> Any:
    """`details` are further fields of `Setting`."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, **details})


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
