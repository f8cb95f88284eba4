"""From another trainer's keys to our settings, with an account of every key."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ..dataset.formats.concepts import is_on
from ..errors import TagloomError
from ..families.table import FAMILIES, foreign_settings
from ..files import typed_path
from ..settings import CAPTION_GROUPS, SETTINGS, TrainSettings
from ..settings.presets import complete
from ..settings.unused import idle_settings

MayRead = Callable[[Path], bool]


class Imported(NamedTuple):
    settings: dict[str, Any]
    not_honoured: list[str]  # keys that would change the result
    no_effect: list[str]  # keys that would not
    trainer: str  # whose file it is
    tied_to_data: list[str]  # keys that hold only for the recipe's own folders

    def values(self) -> dict[str, Any]:
        """With what stops training until the user accepts it."""
        if self.not_honoured:
            return self.settings | {"not_honoured": ", ".join(self.not_honoured)}
        return self.settings

    def describe(self) -> list[str]:
        lines = [self.heading(), ""]
        lines += [f"{name}: {value}".replace("\n", " | ") for name, value in self.settings.items()]
        if self.tied_to_data:
            lines += ["", self.describe_ties()]
        if self.no_effect:
            lines += ["", f"Of no effect on the result: {', '.join(self.no_effect)}"]
        return [*lines, "", self.verdict()]

    def heading(self) -> str:
        return f"Read as the settings of {self.trainer}."

    def describe_ties(self) -> str:
        return f"These hold only for the recipe's own folders, and not for other images: {', '.join(self.tied_to_data)}"

    def verdict(self) -> str:
        if not self.not_honoured:
            return "Tagloom follows all that decides the result."
        keys = ", ".join(self.not_honoured)
        return f"Not honoured, so the result will differ: {keys}. To train without them, turn on accept_recipe."


class Translation:
    """A key that nothing asks for is not honoured, unless it is off."""

    def __init__(
        self, source: Mapping[str, Any], path: Path, may_read: MayRead, trainer: str = "", other_data: str | None = None
    ) -> None:
        self.trainer = trainer
        self.other_data = other_data  # the user's images, in place of the recipe's
        self.tied_to_data: set[str] = set()
        self.not_numbers: set[str] = set()  # keys that should hold one
        self.source = dict(source)
        self.spellings: dict[str, str] = {}  # the file's own name for a key, where that differs
        self.family: str | None = None  # where the file tells
        self.settings: dict[str, Any] = {}
        self.path = path
        self.may_read = may_read
        self._origins: dict[str, tuple[str, ...]] = {}
        self._assumed: set[str] = set()
        self._heeded: set[str] = set()
        self._refused: set[str] = set()
        self._ignored: set[str] = set()

    @property
    def is_flow(self) -> bool:
        return bool(self.family) and "timestep_sampling" in FAMILIES[str(self.family)].takes

    @property
    def loses_its_data(self) -> bool:
        own = self.settings.get("data")
        if not (self.other_data and own):
            return False
        return typed_path(str(self.other_data)) != typed_path(str(own))

    def rename(self, names: Mapping[str, str]) -> None:
        """The file's own names, each with the key that it stands for. Beside that key it stays unread."""
        for written, key in names.items():
            if written in self.source and key not in self.source:
                self.source[key] = self.source.pop(written)
                self.spellings[key] = written

    def assume(self, key: str, value: Any, because_of: str = "") -> None:
        """What its trainer passes on where the file is silent: by default, or because of another key."""
        if self.source.get(key) is not None:
            return
        self.source[key] = value
        if because_of:
            self.spellings[key] = because_of
        else:
            self._assumed.add(key)

    def is_written(self, name: str) -> bool:
        """Whether that setting comes from the file, and not from a default."""
        keys = set(self._origins[name]) - self._assumed
        return any(str(self.source.get(key)).strip() not in ("", "None") for key in keys)

    def unread_keys(self) -> set[str]:
        return self.source.keys() - self._heeded - self._ignored - self._assumed

    def take(self, key: str, default: Any = None) -> Any:
        self._heeded.add(key)
        value = self.source.get(key)
        if value is None or str(value).strip() in ("", "None"):
            return default
        return value

    def is_on(self, key: str, default: bool = False) -> bool:
        return is_on(self.take(key, default))

    def word(self, key: str, default: str = "") -> str:
        return str(self.take(key, default)).strip().lower()

    def number(self, key: str, default: float = 0) -> float:
        try:
            number = float(self.take(key, default))
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not abs(number) < 1e18:
            self.refuse(key)
            self.not_numbers.add(key)
            return default
        return number

    def put(self, name: str, value: Any, *keys: str) -> None:
        try:
            self.settings[name] = SETTINGS[name].parse(value)
        except TagloomError:
            self.refuse(*keys)
        else:
            self._origins[name] = keys

    def copy(self, key: str, name: str, default: Any = None) -> None:
        if (value := self.take(key, default)) is not None:
            self.put(name, value, key)

    def copy_if_on(self, **names: str) -> None:
        """Our names, each with its key."""
        for name, key in names.items():
            if self.is_on(key):
                self.copy(key, name)

    def choose(self, key: str, name: str, choices: Mapping[str, str], default: str = "") -> None:
        if (word := self.word(key, default)) in choices:
            self.put(name, choices[word], key)
        elif word:
            self.refuse(key)

    def require(self, key: str, *usual: Any) -> None:
        """Tagloom does what any of these values do."""
        value = self.take(key)
        if value is not None and _normal(value) not in map(_normal, usual):
            self.refuse(key)
        self._heeded.discard(key)
        self._ignored.add(key)

    def refuse(self, *keys: str) -> None:
        self._refused.update(keys)

    def ignore(self, patterns: str) -> None:
        """Keys that change no result, unless they are heeded. A * matches any text."""
        self._ignored.update(key for key in self.source for pattern in patterns.split() if fnmatchcase(key, pattern))

    def find(self, name: Any, suffixes: tuple[str, ...]) -> Path | None:
        """A file that the recipe names. Its trainer would start in the recipe's folder, or in one above."""
        text = str(name).replace("\\", "/")
        if text == self.path.as_posix():
            return typed_path(self.path)
        if text.startswith("//") or "\0" in text:  # looking at a network path makes Windows log in to its server
            return None
        for start in (Path(), *self.path.parents[:2]):
            path = typed_path(start / text)
            if path.suffix.lower() in suffixes and self.may_read(path) and os.path.isfile(path):
                return path
        return None

    def finish(self) -> Imported:
        dropped = self._unusable()
        for name in dropped:
            del self.settings[name]
        used = {key for name in self.settings for key in self._origins[name]}
        idle = {key for name in dropped for key in self._origins[name]} - used
        unread = self.source.keys() - self._heeded
        refused = self._refused | {key for key in self.unread_keys() if is_on(self.source[key])}
        if self.loses_its_data:
            refused |= self.tied_to_data
        off = {key for key in self._heeded - used if not is_on(self.source.get(key))}
        not_honoured = self._spelt(refused)
        written = self.source.keys() - self._assumed
        no_effect = [key for key in self._spelt((idle | unread | off) & written) if key not in not_honoured]
        if self.other_data:
            self.tied_to_data.clear()
            self.settings["data"] = self.other_data
        settings = {name: self.settings[name] for name in SETTINGS if self.settings.get(name) is not None}
        return Imported(settings, not_honoured, no_effect, self.trainer, sorted(self.tied_to_data))

    def _unusable(self) -> set[str]:
        """Settings that conflict with earlier ones, and those that would do nothing."""
        if self.family:
            foreign = set(foreign_settings(FAMILIES[self.family]))
        else:
            foreign = set()
        if self.settings.get("train_text_encoder") and "train_text_encoder" in foreign:
            self.refuse(*self._origins["train_text_encoder"])
        accepted: dict[str, Any] = {}
        for name in (name for name in self.settings if name not in foreign):
            try:
                for group in (TrainSettings, *CAPTION_GROUPS):
                    group.pick(accepted | {name: self.settings[name]})
            except TagloomError:
                self.refuse(*self._origins[name])
            else:
                accepted[name] = self.settings[name]
        idle = idle_settings(complete(TrainSettings.pick(accepted), 512, None))
        return self.settings.keys() - (accepted.keys() - idle)

    def _spelt(self, keys: Iterable[str]) -> list[str]:
        return sorted({self.spellings.get(key, key) for key in keys})


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as `outer.inner`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and prefix.count(".") < 4:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _normal(value: Any) -> Any:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        word = str(value).strip().lower()
        return {"true": 1.0, "false": 0.0}.get(word, word)
