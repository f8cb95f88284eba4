"""Where a saved state lies."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class State:
    """A handle to a saved state. Its folder appears whole and never changes."""

    folder: Path

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix("step-"))

    @property
    def chain_mark(self) -> Path:
        """It exists once another run continues this state, which is then never pruned."""
        return self.folder.with_name(f"{self.folder.name}-continued")
