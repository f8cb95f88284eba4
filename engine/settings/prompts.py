"""Sample prompts, with kohya's options behind them: `a tram --w 832 --h 1216 --d 42 --n blurry`."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import TagloomError
from .definition import Setting

_CFG = Setting("cfg", float, None, "", 1, 30)
OPTIONS = {
    "w": Setting("width", int, None, "", 64, 4096),
    "h": Setting("height", int, None, "", 64, 4096),
    "d": Setting("seed", int, None, "", 0, 2**63 - 1),
    "s": Setting("steps", int, None, "", 1, 200),
    "l": _CFG,
    "g": _CFG,  # FLUX's guidance
    "n": Setting("negative", str, "", ""),
}
_OPTION = re.compile(r"(?:^|\s)--([a-z]+)(?:\s|$)", re.IGNORECASE)


class SamplePrompt(NamedTuple):
    """None takes the run's setting."""

    text: str
    width: int | None = None
    height: int | None = None
    seed: int | None = None
    steps: int | None = None
    cfg: float | None = None
    negative: str | None = None


def read_prompts(text: str) -> list[SamplePrompt]:
    """A line that cannot be read stays text, as a stored run may hold one. `check_prompts` refuses it in a new run."""
    prompts = []
    for line in _lines(text):
        prompt = SamplePrompt(line)
        with suppress(TagloomError):
            prompt = _read(line)
        prompts.append(prompt)
    return prompts


def check_prompts(text: str) -> None:
    for line in _lines(text):
        _read(line)


def _lines(text: str) -> list[str]:
    return [line.strip() for line in re.split(r"\n| \| ", text) if line.strip()]


def _read(line: str) -> SamplePrompt:
    text, *rest = _OPTION.split(line)
    values: dict[str, Any] = {}
    for letter, value in zip(rest[::2], rest[1::2], strict=True):
        if not (option := OPTIONS.get(letter.lower())):
            known = ", ".join(f"--{known} {option.name}" for known, option in OPTIONS.items())
            raise TagloomError(f"A sample prompt cannot take --{letter}", f"It takes {known}.")
        try:
            values[option.name] = option.parse(value.strip())
        except TagloomError as error:
            raise TagloomError(f"In a sample prompt, {error.problem.cause}", error.problem.remedy) from None
    return SamplePrompt(text.strip(), **values)
