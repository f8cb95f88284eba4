"""What is held where, and how a step is run."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    images_at_once: int  # in one pass. Larger batches are split
    eight_bit: bool = False  # the frozen weights
    sharded: bool = False
    checkpointed: tuple[int, ...] = ()  # among the model's blocks
    compiled: bool = False
    graphs: bool = False
    blocks: int = 0
    needed_bytes: int = 0  # on the card, by count. 0 where nothing was counted
    free_bytes: int = 0

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - self.needed_bytes

    def describe(self, batch_size: int) -> Iterator[str]:
        if self.sharded:
            yield "The weights are sharded."
        if self.eight_bit:
            yield "The frozen weights are held in 8 bits."
        if self.images_at_once < batch_size:
            yield f"Each batch is split into passes of {self.images_at_once}, to fit the card."
        if self.checkpointed:
            yield f"Gradient checkpointing is on for {len(self.checkpointed)} of {self.blocks} blocks."
