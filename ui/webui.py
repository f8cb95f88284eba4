"""The tab inside A1111 and Forge."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modules import call_queue, devices, paths, script_callbacks, sd_models, shared

from ..engine.dataset.dataset import Dataset
from ..engine.errors import TagloomError
from ..engine.files import typed_path
from ..engine.settings import DatasetSettings
from .host import Host
from .tab import build_tab


class Webui(Host):
    def checkpoints(self) -> list[str]:
        return sorted(self._checkpoint_files(), key=str.lower)

    def checkpoint_path(self, choice: str) -> str:
        files = self._checkpoint_files()
        if choice not in files and _is_shared():
            raise TagloomError("This webui can be reached from other machines, so pick a checkpoint from the list.")
        return files.get(choice, choice)

    def read_dataset(self, settings: DatasetSettings) -> Dataset:
        if not _is_shared():
            return super().read_dataset(settings)
        _check_allowed(typed_path(settings.data or ""))
        dataset = super().read_dataset(settings)
        used = [*dataset.files, *(example.path for example in dataset.examples)]  # lists and links point anywhere
        for place in {path if os.path.islink(path) else os.path.dirname(path) for path in used}:
            _check_allowed(Path(place))
        return dataset

    def models_folder(self, mode: str) -> Path:
        if mode == "lora":
            return Path(getattr(shared.cmd_opts, "lora_dir", None) or Path(paths.models_path, "Lora"))
        return Path(getattr(shared.cmd_opts, "ckpt_dir", None) or sd_models.model_path)

    @contextmanager
    def lending_gpu(self) -> Iterator[None]:
        with call_queue.queue_lock:  # Generate waits meanwhile
            model = sd_models.model_data.sd_model  # shared.sd_model would load one
            if model is not None:
                sd_models.unload_model_weights()
                devices.torch_gc()
            try:
                yield
            finally:
                # Forge brings its model back by itself; A1111 does not.
                if model is not None:
                    sd_models.send_model_to_device(model)

    @staticmethod
    def _checkpoint_files() -> dict[str, str]:
        return {checkpoint.name: checkpoint.filename for checkpoint in sd_models.checkpoints_list.values()}


def _is_shared() -> bool:
    return bool(shared.cmd_opts.webui_is_non_local)


def _check_allowed(path: Path) -> None:
    """--listen adds no login, so without this any visitor could read this machine's pictures."""
    roots = [typed_path(entry) for entry in os.environ.get("TAGLOOM_DATASETS", "").split(os.pathsep) if entry]
    # By name first: merely resolving a network path makes Windows log in to that server.
    if not any(path.is_relative_to(root) and path.resolve().is_relative_to(root.resolve()) for root in roots):
        raise TagloomError(
            "This webui can be reached from other machines, so Tagloom reads only the folders that its owner "
            "lists in the environment variable TAGLOOM_DATASETS."
        )


def add_tab() -> None:
    script_callbacks.on_ui_tabs(lambda: [(build_tab(Webui()), "Tagloom", "tagloom")])
