"""The tab inside A1111 and Forge."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from modules import call_queue, devices, paths, script_callbacks, sd_models, shared

from ..engine.dataset.dataset import Dataset
from ..engine.errors import TagloomError
from ..engine.files import typed_path
from ..engine.settings import DatasetSettings
from .host import Host
from .tab import build_tab

_SHARED = "This webui can be reached from other machines"


class Webui(Host):
    lists_models = True

    def __init__(self) -> None:
        super().__init__(os.environ.get("TAGLOOM_RUNS"))
        # Reload UI imports us anew, while the work goes on.
        work = (self.gpu, self.training, self.tagging, self.measuring)
        self.gpu, self.training, self.tagging, self.measuring = vars(shared).setdefault("tagloom_work", work)

    def checkpoints(self, refresh: bool = False) -> dict[str, str]:
        if refresh:
            sd_models.list_models()
        listed = sorted(sd_models.checkpoints_list.values(), key=lambda checkpoint: checkpoint.name.lower())
        return {checkpoint.name: checkpoint.filename for checkpoint in listed}

    def part_files(self) -> dict[str, str]:
        files = (
            path
            for folder in ("text_encoder", "VAE")
            for path in Path(paths.models_path, folder).rglob("*.safetensors")
        )
        return {path.relative_to(paths.models_path).as_posix(): str(path) for path in sorted(files)}

    def check_model(self, path: str) -> None:
        if not _is_shared() or path in (
            *self.checkpoints().values(),
            *self.part_files().values(),
            str(self.demo_model),
        ):
            return
        if not _is_within(typed_path(path), [typed_path(self.models_folder(whole_models=False))]):
            raise TagloomError(f"{_SHARED}, so pick models from the lists, and a LoRA from its LoRA folder.")

    def may_read(self, path: Path) -> bool:
        return not _is_shared() or _is_within(path, self._allowed_folders())

    def read_dataset(self, settings: DatasetSettings) -> Dataset:
        if not _is_shared():
            return super().read_dataset(settings)
        self._check_allowed(map(typed_path, filter(None, (settings.data, settings.regularisation_data))))
        dataset = super().read_dataset(settings)
        used = [*dataset.files, *(example.path for example in dataset.examples)]  # lists and links point anywhere
        places = {path if os.path.islink(path) else os.path.dirname(path) for path in used}
        self._check_allowed(map(Path, places))
        return dataset

    def models_folder(self, whole_models: bool) -> Path:
        if not whole_models:
            return Path(getattr(shared.cmd_opts, "lora_dir", None) or Path(paths.models_path, "Lora"))
        return Path(getattr(shared.cmd_opts, "ckpt_dir", None) or sd_models.model_path)

    @contextmanager
    def lending_gpu(self) -> Iterator[None]:
        loads_on_demand = hasattr(sd_models, "FakeInitialModel")  # Forge and Neo
        making_room = _dropping_model if loads_on_demand else _parking_model
        with call_queue.queue_lock, making_room():  # Generate waits meanwhile
            yield

    def _allowed_folders(self) -> list[Path]:
        listed = os.environ.get("TAGLOOM_DATASETS", "").split(os.pathsep)
        return [*(typed_path(entry) for entry in listed if entry), self.demo_data]

    def _check_allowed(self, paths: Iterable[Path]) -> None:
        """--listen adds no login, so without this any visitor could read this machine's pictures."""
        if not all(map(self.may_read, paths)):
            raise TagloomError(
                f"{_SHARED}, so Tagloom reads only the folders that its owner lists in the environment variable "
                "TAGLOOM_DATASETS."
            )


@contextmanager
def _dropping_model() -> Iterator[None]:
    """Unloading only moves the model to RAM, which training needs too. The next Generate reads it from disk again."""
    sd_models.unload_model_weights()
    sd_models.model_data.sd_model = sd_models.FakeInitialModel()  # as when the webui has just started
    sd_models.model_data.forge_hash = ""
    gc.collect()
    devices.torch_gc()
    if platform.libc_ver()[0] == "glibc":  # it keeps freed tensors of up to 32 MB for itself
        ctypes.CDLL(None).malloc_trim(0)
    yield


@contextmanager
def _parking_model() -> Iterator[None]:
    """A1111 and forge-classic expect a model at all times, so theirs waits in RAM."""
    model = sd_models.model_data.sd_model  # shared.sd_model would load one
    if model is not None:
        sd_models.unload_model_weights()
        devices.torch_gc()
    try:
        yield
    finally:
        if model is not None and hasattr(sd_models, "send_model_to_device"):  # else it comes back by itself
            sd_models.send_model_to_device(model)


def _is_shared() -> bool:
    return any(vars(shared.cmd_opts).get(name) for name in ("webui_is_non_local", "listen", "share", "server_name"))


def _is_within(path: Path, roots: list[Path]) -> bool:
    # By name first: merely resolving a network path makes Windows log in to that server.
    return any(path.is_relative_to(root) and path.resolve().is_relative_to(root.resolve()) for root in roots)


def _tabs() -> list[tuple[object, str, str]]:
    if shared.opts.temp_dir:  # the gallery's pictures go there, and Neo's default one may not exist
        os.makedirs(shared.opts.temp_dir, exist_ok=True)
    return [(build_tab(Webui()), "Tagloom", "tagloom")]


def add_tab() -> None:
    script_callbacks.on_ui_tabs(_tabs)
