"""What both sides of a job know: which work it is, and the files through which they talk."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class JobKind(NamedTuple):
    title: str  # as in "Waiting for the GPU, which a report is using"
    function: str  # module:name, since it may need torch. It takes a `JobContext`, and then the job's arguments
    loads_models: bool = False


@dataclass(frozen=True)
class JobFolder:
    """A run folder is one. Other jobs get a temporary one."""

    folder: Path

    @property
    def request(self) -> Path:
        return self.folder / "request.json"

    @property
    def events(self) -> Path:
        return self.folder / "events.jsonl"

    @property
    def log(self) -> Path:
        return self.folder / "worker.log"

    @property
    def stop_request(self) -> Path:
        return self.folder / "stop"
