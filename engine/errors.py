"""The one exception that front ends show as a plain message."""

from collections.abc import Iterable
from difflib import get_close_matches


class TagloomError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Known: {', '.join(names)}."
