"""The two ways of training a model: which weights learn, and which file comes out."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import nn

from ..models.family import Model
from ..settings import TrainSettings
from .hardware import Hardware
from .lora import attach_lora


class Adapter(Protocol):
    parameters: dict[str, nn.Parameter]  # always fp32

    def __init__(self, model: Model, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        """Loads the model's weights."""

    def computing(self) -> AbstractContextManager[Any]:
        """Wraps the forward pass."""

    def export(self, path: Path, metadata: dict[str, str]) -> None: ...


class LoraAdapter:
    def __init__(self, model: Model, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        model.load(hardware.device, hardware.dtype, hardware.dtype)
        self._alpha = settings.alpha or settings.rank
        self._layers = attach_lora(model.lora_targets(settings.train_text_encoder), settings.rank, self._alpha, seed)
        self.parameters = {
            f"{name}.lora_{side}.weight": getattr(layer, side)
            for name, layer in self._layers.items()
            for side in ("down", "up")
        }

    def computing(self) -> AbstractContextManager[Any]:
        return nullcontext()  # the frozen weights are in the compute type already, so autocast would only add casts

    def export(self, path: Path, metadata: dict[str, str]) -> None:
        """kohya's format."""
        tensors = {name: weight.detach().to("cpu", torch.float16) for name, weight in self.parameters.items()}
        save_file(
            tensors | {f"{name}.alpha": torch.tensor(float(self._alpha)) for name in self._layers}, path, metadata
        )


class FullAdapter:
    def __init__(self, model: Model, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        self._model, self._hardware, self._text = model, hardware, settings.train_text_encoder
        model.load(hardware.device, torch.float32, torch.float32 if self._text else hardware.dtype)
        networks = nn.ModuleDict({"denoiser": model.denoiser, **(model.text_encoders if self._text else {})})
        self.parameters = dict(networks.requires_grad_().named_parameters())

    def computing(self) -> AbstractContextManager[Any]:
        device, dtype = self._hardware.device, self._hardware.dtype
        return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)

    def export(self, path: Path, metadata: dict[str, str]) -> None:
        self._model.export(path, self._text, metadata)


ADAPTERS: dict[str, type[Adapter]] = {"lora": LoraAdapter, "full": FullAdapter}
