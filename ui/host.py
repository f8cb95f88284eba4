"""What the tab asks of the program that it lives in. This one is the tab on its own."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ..engine.dataset.dataset import Dataset
from ..engine.dataset.formats.reading import read_dataset
from ..engine.files import typed_path
from ..engine.runs.delivery import deliver
from ..engine.runs.run import Run
from ..engine.settings import DatasetSettings
from .background import Chore, GpuTurn
from .training import Training


class Host:
    lists_models = False

    def __init__(self, runs: str | None = None) -> None:
        # Not under a webui's own folder, whose files anyone who reaches the page can download.
        self.runs = typed_path(runs or "~/tagloom-runs")
        self.demo_data = self.runs / "tagloom-demo" / "data"
        self.demo_model = self.runs / "tagloom-demo" / "model"
        self.gpu = GpuTurn()
        self.training = Training(self.gpu, self.lending_gpu, self.send)
        self.training.recall(self.runs)
        self.tagging = Chore("the tagger", self.gpu)
        self.measuring = Chore("a report", self.gpu)

    def checkpoints(self, refresh: bool = False) -> dict[str, str]:
        """Paths, by the names in its list."""
        return {}

    def part_files(self) -> dict[str, str]:
        """Likewise, its text encoders and VAEs."""
        return {}

    def check_model(self, path: str) -> None:
        """Raises unless visitors may use this checkpoint, part or LoRA."""

    def may_read(self, path: Path) -> bool:
        """Whether visitors may see what this file holds."""
        return True

    def read_dataset(self, settings: DatasetSettings) -> Dataset:
        return read_dataset(settings)

    def models_folder(self, whole_models: bool) -> Path | None:
        """Where the host lists its checkpoints, or else its LoRAs."""
        return None

    def lending_gpu(self) -> AbstractContextManager[None]:
        return nullcontext()

    def send(self, run: Run, path: Path) -> str:
        """Put one of the run's models into the host's list, where there is one and it can use the model."""
        settings = run.settings()
        folder = self.models_folder(settings.trains_base)
        if not folder or settings.model == str(self.demo_model):
            return f"Saved as {path}"
        return f"Saved as {deliver(path, folder, path.stem)}. Refresh the list to use it."
