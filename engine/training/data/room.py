"""The card's memory between steps."""

from typing import Protocol


class Room(Protocol):
    @property
    def is_tight(self) -> bool:
        """Whether making room costs time, so that it should be done seldom."""

    def make_room(self) -> None:
        """Before any work on the card between steps."""
