"""What the tab asks of the program that it lives in. This one is the tab on its own."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ..engine.files import typed_path


class Host:
    def __init__(self, runs: str | None = None) -> None:
        # Not under a webui's own folder, whose files anyone who reaches the page can download.
        self.runs = typed_path(runs or "~/tagloom-runs")

    def checkpoints(self) -> list[str]:
        return []

    def checkpoint_path(self, choice: str) -> str:
        return choice

    def check_dataset_path(self, folder: str) -> None:
        """Refuses a folder that visitors of the page may not read."""

    def models_folder(self, mode: str) -> Path | None:
        """Where the host lists models of this kind."""
        return None

    def lending_gpu(self) -> AbstractContextManager[None]:
        return nullcontext()
