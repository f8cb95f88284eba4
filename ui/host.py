"""What the tab asks of the program that it lives in. This one is the tab on its own."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ..engine.dataset.dataset import Dataset
from ..engine.dataset.formats import read_dataset
from ..engine.files import typed_path
from ..engine.settings import DatasetSettings


class Host:
    def __init__(self, runs: str | None = None) -> None:
        # Not under a webui's own folder, whose files anyone who reaches the page can download.
        self.runs = typed_path(runs or "~/tagloom-runs")

    def checkpoints(self) -> list[str]:
        return []

    def checkpoint_path(self, choice: str) -> str:
        return choice

    def read_dataset(self, settings: DatasetSettings) -> Dataset:
        return read_dataset(settings)

    def models_folder(self, mode: str) -> Path | None:
        """Where the host lists models of this kind."""
        return None

    def lending_gpu(self) -> AbstractContextManager[None]:
        return nullcontext()
