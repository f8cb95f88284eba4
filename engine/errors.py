"""What is wrong with something that the user gave, and the one exception that front ends show as a plain message."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from .packages import pip_arguments, pip_command
from .shells import typed_command

_PACKAGES = {"bs4": "beautifulsoup4", "yaml": "pyyaml", "PIL": "pillow", "prodigyplus": "prodigy-plus-schedule-free"}


class Problem(NamedTuple):
    cause: str
    remedy: str = ""
    file: str = ""
    line: int | None = None
    kind: str = "bad_file"

    def __str__(self) -> str:
        place = self.file + (f", line {self.line}" if self.line else "")
        message = f"{self.cause}. {self.remedy}" if self.remedy else self.cause
        return f"{place}: {message}" if place else message


class TagloomError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""

    def __init__(self, cause: str, remedy: str = "", file: str | Path = "", line: int | None = None) -> None:
        self.problem = Problem(cause, remedy, str(file), line)
        super().__init__(str(self.problem))


@contextmanager
def blaming(file: str | Path, line: int | None = None) -> Iterator[None]:
    """Names this file in errors that name none."""
    try:
        yield
    except TagloomError as error:
        if error.problem.file:
            raise
        raise TagloomError(error.problem.cause, error.problem.remedy, file, line) from None


def not_installed(*modules: str) -> TagloomError:
    packages = [_PACKAGES.get(name, name) for name in modules]
    constraints = Path(tempfile.mkdtemp(prefix="tagloom-"), "installed-versions.txt")  # it stays, for the user's pip
    typed = typed_command(pip_command(*pip_arguments(packages, constraints)))
    return TagloomError(f"Tagloom needs {' '.join(packages)} for this", f"Run this, then restart: {typed}")


def missing_package(error: ModuleNotFoundError) -> TagloomError:
    return not_installed(str(error.name).partition(".")[0])


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Known: {', '.join(names)}."
