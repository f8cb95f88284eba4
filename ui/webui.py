"""The tab inside A1111 and Forge."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modules import call_queue, devices, paths, script_callbacks, sd_models, shared

from ..engine.errors import TagloomError
from ..engine.files import typed_path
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

    def check_dataset_path(self, folder: str) -> None:
        # --listen adds no login, so without this any visitor could read this machine's pictures.
        allowed = [typed_path(entry) for entry in os.environ.get("TAGLOOM_DATASETS", "").split(os.pathsep) if entry]
        if _is_shared() and not any(_lies_in(typed_path(folder), root) for root in allowed):
            raise TagloomError(
                "This webui can be reached from other machines, so Tagloom reads only the folders that its owner "
                "lists in the environment variable TAGLOOM_DATASETS."
            )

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
                if model is not None and not hasattr(model, "forge_objects"):
                    sd_models.send_model_to_device(model)

    @staticmethod
    def _checkpoint_files() -> dict[str, str]:
        return {checkpoint.name: checkpoint.filename for checkpoint in sd_models.checkpoints_list.values()}


def _is_shared() -> bool:
    return bool(shared.cmd_opts.webui_is_non_local)


def _lies_in(path: Path, root: Path) -> bool:
    # By name first: merely resolving a network path makes Windows log in to that server.
    return path.is_relative_to(root) and path.resolve().is_relative_to(root.resolve())


def add_tab() -> None:
    script_callbacks.on_ui_tabs(lambda: [(build_tab(Webui()), "Tagloom", "tagloom")])
