"""What is held where, and how a step is run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .storages import STORAGES

_GIB = 2**30


@dataclass(frozen=True)
class Placement:
    # What the memory demands.
    images_at_once: int  # in one pass. Larger batches are split
    storage: str | None = None  # of the frozen weights, among STORAGES
    sharded: bool = False
    checkpointed: tuple[int, ...] = ()  # among the model's blocks
    swapped: tuple[int, ...] = ()  # these wait in RAM, and are checkpointed too
    graphs: bool = False
    # The fast ways, which tuning turns on.
    attention: str | None = None  # the kernel to prefer, as torch's SDPBackend names it
    channels_last: bool = False
    prefetch: bool = False  # swapped blocks travel on a stream of their own, ahead of need
    compiled: bool = False
    int8_layers: tuple[str, ...] = ()  # those that multiply in 8 bits
    # By count. 0 where nothing was counted.
    blocks: int = 0
    needed_bytes: int = 0  # on the card
    pass_bytes: int = 0  # of those, what a pass takes and gives back
    free_bytes: int = 0
    ram_bytes: int = 0

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - self.needed_bytes

    def exact_and_plain(self) -> "Placement":
        """Without the fast ways that leave the result as it is."""
        return replace(self, graphs=False, attention=None, channels_last=False, prefetch=False, compiled=False)

    def describe(self, batch_size: int) -> Iterator[str]:
        if self.needed_bytes:
            card = f"{self.needed_bytes / _GIB:.1f} GB of VRAM, of {self.free_bytes / _GIB:.1f} GB free"
            yield f"By count, training needs {card}, and {self.ram_bytes / _GIB:.1f} GB of RAM."
        if self.sharded:
            yield "The weights are sharded."
        if self.storage:
            yield STORAGES[self.storage].note
        if self.images_at_once < batch_size:
            yield f"Each batch is split into passes of {self.images_at_once}, to fit the card."
        if self.checkpointed:
            yield f"Gradient checkpointing is on for {len(self.checkpointed)} of {self.blocks} blocks."
        if self.swapped:
            yield f"{len(self.swapped)} of {self.blocks} blocks wait in RAM, and come to the card as they are needed."
