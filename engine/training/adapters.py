"""The two ways of training a model: which weights learn, and which file comes out."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import nn

from ..errors import blaming
from ..models.family import Model
from ..settings import TrainSettings
from ..weights.listing import list_weights, widened_bytes
from ..weights.reading import read_weights
from .hardware import Hardware
from .lora_network import LoraNetwork
from .sharding import shard, wants_sharding, whole

Exporter = Callable[[Path, dict[str, str]], None]  # writes to a path, with metadata


class Adapter(Protocol):
    parameters: dict[str, nn.Parameter]
    text_names: set[str]  # the text encoders' among them
    leaves: list[nn.Parameter]  # the same weights, in the tensors that autograd gives gradients to
    autocasts: bool  # the weights that the forward pass meets are wider than the type it computes in
    sharded: bool
    passing_bytes: int  # held only during a step, beside activations
    export_bytes: int

    def __init__(self, model: Model, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        """Loads the model's weights."""

    def begin(self) -> None:
        """Called when training starts from no state."""

    def bound(self) -> AbstractContextManager[Any]:
        """Wraps the forward and the backward pass."""

    def clear_gradients(self) -> None: ...

    def exporter(self) -> Exporter:
        """Takes the weights as they are now. Every process must ask, though only one writes."""


class LoraAdapter:
    sharded = False

    def __init__(self, model: Model, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        model.load_denoiser(hardware.device, hardware.dtype, _needs_eight_bits(model, settings, hardware))
        _load_text_encoders(model, settings, hardware, hardware.dtype)
        if not settings.dora:  # it scales the input of each projection differently
            model.fuse_projections()
        self._model = model
        targets = model.lora_targets(settings.train_text_encoder, settings.conv_rank > 0)
        self.network, self._initial = LoraNetwork(targets, settings, seed), settings.initial_lora
        self.parameters, self.leaves, self.autocasts = self.network.parameters, [self.network.flat], False
        of_text, self._format = (
            {name for name, (own, _) in targets.items() if own is not model.denoiser},
            model.lora_format,
        )
        self.text_names = {name for name in self.parameters if name.partition(".")[0] in of_text}
        # Each weight's cast and its gradient. The fp32 gradients that follow come when the activations are gone.
        self.passing_bytes, self.export_bytes = 4 * len(self.network.flat), 2 * len(self.network.flat)

    def begin(self) -> None:
        if self._initial:
            with blaming(self._initial):
                tensors = read_weights(list_weights(Path(self._initial)))
                self.network.start_from(self._model.renamed_lora(tensors))

    def bound(self) -> AbstractContextManager[Any]:
        return self.network.bound()

    def clear_gradients(self) -> None:
        assert self.network.flat.grad is not None
        self.network.flat.grad.zero_()

    def exporter(self) -> Exporter:
        return partial(save_file, self.network.tensors() if self._format == "kohya" else self.network.peft_tensors())


class FullAdapter:
    def __init__(self, model: Model, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        self._model, self._text = model, settings.train_text_encoder
        dtype = torch.bfloat16 if settings.fused_backward else torch.float32
        self.sharded = wants_sharding(settings, hardware)
        model.load_denoiser(torch.device("cpu") if self.sharded else hardware.device, dtype)
        _load_text_encoders(model, settings, hardware, dtype)
        networks = nn.ModuleDict({"denoiser": model.denoiser, **(model.text_encoders if self._text else {})})
        self._networks = networks.requires_grad_()
        if self.sharded:
            shard(model, hardware)
        self.parameters = dict(networks.named_parameters())
        self.text_names = {name for name in self.parameters if not name.startswith("denoiser.")}
        self.leaves, self.autocasts = list(self.parameters.values()), dtype != hardware.dtype
        sizes = [4 * parameter.numel() for parameter in self.leaves]
        self.passing_bytes = 6 * max(sizes) if settings.fused_backward else sum(sizes)
        self.export_bytes = sum(widened_bytes(list_weights(file)) for file in model.checkpoint.files())

    def begin(self) -> None:
        pass

    def bound(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def clear_gradients(self) -> None:
        for parameter in self.leaves:
            parameter.grad = None

    def exporter(self) -> Exporter:
        trained = {
            part: {name: whole(t) for name, t in one.state_dict().items()} for part, one in self._networks.items()
        }
        return lambda path, metadata: self._model.export(path, trained, metadata)


def _needs_eight_bits(model: Model, settings: TrainSettings, hardware: Hardware) -> bool:
    if settings.base_8bit is not None or not (free := hardware.free_bytes()):
        return bool(settings.base_8bit)
    return sum(weight.numel() for weight in model.denoiser.parameters()) * hardware.dtype.itemsize > 0.7 * free


def _load_text_encoders(model: Model, settings: TrainSettings, hardware: Hardware, dtype: torch.dtype) -> None:
    if settings.train_text_encoder:
        model.load_text_encoders(hardware.device, dtype)
    else:
        model.load_text_encoders(torch.device("cpu"), hardware.dtype)
        for encoder in model.text_encoders.values():
            hardware.stream(encoder)


ADAPTERS: dict[str, type[Adapter]] = {"lora": LoraAdapter, "full": FullAdapter}
