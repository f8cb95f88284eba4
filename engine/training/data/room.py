"""The card's memory between steps."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor

from ...jobs.failures import is_out_of_memory

T = TypeVar("T")


class Room(Protocol):
    @property
    def is_tight(self) -> bool:
        """Whether making room costs time, so that it should be done seldom."""

    def between_steps(self, work: Callable[[], T]) -> T:
        """Any work on the card that is no step. If the card runs out, it is done again with more room."""


def in_halves_if_needed(work: Callable[[Tensor], T], rows: Tensor) -> list[T]:
    """The result for all the rows, or those for ever smaller parts while the card runs out."""
    try:
        return [work(rows)]
    except RuntimeError as error:
        if len(rows) == 1 or not is_out_of_memory(error):
            raise
    # Here, where the error no longer holds the work's tensors.
    return [result for half in rows.chunk(2) for result in in_halves_if_needed(work, half)]
