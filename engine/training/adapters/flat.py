"""Adapters that wrap a model's layers. Their weights lie in one buffer: one cast and one gradient serve all."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ...errors import TagloomError
from ...families.model import Model, Targets
from ...families.parts.layers import Fused
from ...randomness import generator
from ...settings import TrainSettings
from ...weights.listing import list_weights
from ...weights.reading import read_weights
from .adapter import Adapter, Exporter, WeightRole
from .layer_filter import filtered


class TensorKind(NamedTuple):
    """One of the tensors that an adapter has for a layer."""

    attribute: str  # under which the layer finds it
    key: str  # after the layer's name, in states and files
    scale: float = 1  # the layer gets it multiplied by this
    stays_wide: bool = False  # in fp32, whatever type the layer computes in
    rate_factor: float = 1
    decays: bool = True
    neutral: float | None = None  # at which the layer is the frozen one, for the kinds that its effect is linear in


class AdaptedLayer(nn.Module):
    """It holds the frozen layer. The adapter's tensors are lent to it for each pass."""

    def __init__(self, base: Any, parts: int) -> None:
        """A fused layer has several `parts` of equal size, with an adapter for each."""
        super().__init__()
        self.base = base
        self.parts = parts


_Loan = tuple[AdaptedLayer, str, Tensor]  # a layer, an attribute of it, and its value during a pass


class FlatAdapter(Adapter):
    """A subclass declares its tensors, their start values, its layers and its file."""

    def __init__(self, model: Model, settings: TrainSettings, seed: int) -> None:
        self.model = model
        self.settings = settings
        targets = self._targets()
        paths = {path for network, path in targets.values() if network is model.denoiser}
        fused = model.fuse_projections(paths) if self.shares_projections() else {}
        self.layers = self._attach(targets, fused)
        starts = {
            name: self.start_values(layer, generator(seed, "lora", name))
            for layer, names in self.layers.items()
            for name in names
        }
        # For each kind of tensor, the layers that have it, and its shape with the parts of a fused layer stacked.
        self._shapes: dict[TensorKind, dict[AdaptedLayer, torch.Size]] = {kind: {} for kind in self.kinds()}
        self.roles = {}
        values = {}
        for kind, shapes in self._shapes.items():
            for layer, names in self.layers.items():
                for name in (name for name in names if kind.key in starts[name]):
                    key = f"{name}.{kind.key}"
                    values[key] = starts[name][kind.key]
                    self.roles[key] = WeightRole(targets[name][0] is not model.denoiser, kind.rate_factor, kind.decays)
                    shapes[layer] = _stacked(values[key].shape, len(names))
        self._lay_out(values)
        self._sizes = {kind: [shape.numel() for shape in shapes.values()] for kind, shapes in self._shapes.items()}
        self._lent: list[_Loan] = []

    @abstractmethod
    def kinds(self) -> list[TensorKind]: ...

    @abstractmethod
    def wrap(self, base: Any, parts: int) -> AdaptedLayer: ...

    @abstractmethod
    def start_values(self, layer: AdaptedLayer, random: np.random.Generator) -> dict[str, Tensor]:
        """By their keys, for one part of the layer."""

    @abstractmethod
    def file_tensors(self) -> dict[str, Tensor]:
        """Copies on the CPU, as its file holds them."""

    def shares_projections(self) -> bool:
        """Whether its layers can have several parts."""
        return False

    def layers_with(self, kind: TensorKind) -> list[AdaptedLayer]:
        return list(self._shapes[kind])

    def neutral_values(self, kind: TensorKind) -> Tensor | None:
        """Its `neutral`, or one for each of that kind's weights."""
        if kind.neutral is None:
            return None
        return self.flat.new_full((), kind.neutral)

    @contextmanager
    def bound(self) -> Iterator[None]:
        """It must span the backward pass too, for checkpointing."""
        with self._lending(self._stretches(self.flat)):
            yield

    @contextmanager
    def scaled(self, strength: float) -> Iterator[None]:
        stretches = self._stretches(self.flat)
        with self._lending({kind: self._weakened(kind, values, strength) for kind, values in stretches.items()}):
            yield

    def _stretches(self, flat: Tensor) -> dict[TensorKind, Tensor]:
        """The part of the buffer that each kind takes."""
        lengths = [sum(sizes) for sizes in self._sizes.values()]
        return dict(zip(self._sizes, flat.split(lengths), strict=True))

    def _weakened(self, kind: TensorKind, values: Tensor, strength: float) -> Tensor:
        if strength == 1:  # DoRA's neutral values take a pass over all weights
            return values
        neutral = self.neutral_values(kind)
        if neutral is None:
            return values
        return neutral + strength * (values - neutral)

    @contextmanager
    def _lending(self, stretches: dict[TensorKind, Tensor]) -> Iterator[None]:
        earlier = self._lent
        self._lent = []
        for kind, stretch in stretches.items():
            if kind.scale != 1:
                stretch = stretch * kind.scale
            if not kind.stays_wide:
                stretch = stretch.to(self.model.like.dtype)
            pieces = stretch.split(self._sizes[kind])
            for (layer, shape), piece in zip(self._shapes[kind].items(), pieces, strict=False):
                self._lent.append((layer, kind.attribute, piece.view(shape)))
        _lend(self._lent)
        try:
            yield
        finally:  # a lent weight would keep this pass's autograd graph alive
            for layer, attribute, _ in self._lent:
                del vars(layer)[attribute]
            self._lent = earlier
            _lend(earlier)

    def clear_gradients(self) -> None:
        assert self.flat.grad is not None
        self.flat.grad.zero_()

    def export_bytes(self) -> int:
        item_bytes = 4 if self.settings.save_precision == "fp32" else 2
        return item_bytes * len(self.flat)

    def exporter(self) -> Exporter:
        return partial(save_file, self.file_tensors())

    def load_save(self, path: Path, strength: float = 1) -> None:
        tensors = read_weights(list_weights(path))
        for key, weight in self.parameters.items():
            try:
                saved = self.from_file(key, tensors).float().view_as(weight)
            except (KeyError, RuntimeError):
                raise TagloomError(f"its {key} does not fit this run", "Put the run's own file back.") from None
            weight.data.copy_(saved)
        for kind, stretch in self._stretches(self.flat.data).items():
            stretch.copy_(self._weakened(kind, stretch, strength))

    def from_file(self, key: str, tensors: dict[str, Tensor]) -> Tensor:
        """The inverse of `file_tensors`."""
        return tensors[key]

    def _targets(self) -> Targets:
        model = self.model
        settings = self.settings
        targets = model.lora_targets(settings.train_text_encoder, settings.conv_rank > 0, settings.layers == "all")
        if settings.train_norms:
            targets |= model.norm_targets()
        paths = {name: path for name, (network, path) in targets.items() if network is model.denoiser}
        left_out = paths.keys() - set(filtered(paths, settings.layer_filter))
        return {name: target for name, target in targets.items() if name not in left_out}

    def _attach(self, targets: Targets, fused: Fused) -> dict[AdaptedLayer, list[str]]:
        places: dict[tuple[nn.Module, str], dict[int, str]] = {}
        for name, (network, path) in targets.items():
            path, part = fused.get(path, (path, 0))
            places.setdefault((network, path), {})[part] = name
        layers = {}
        for (network, path), parts in places.items():
            names = [parts[part] for part in sorted(parts)]
            parent, _, child = path.rpartition(".")
            base: Any = network.get_submodule(path)
            layer = self.wrap(base, len(names))
            setattr(network.get_submodule(parent), child, layer)
            layers[layer] = names
        return layers

    def _lay_out(self, values: dict[str, Tensor]) -> None:
        """Optimizers and states see views of the buffer, which keeps Adafactor's shapes."""
        self.flat = nn.Parameter(torch.cat([value.flatten().to(self.model.like.device) for value in values.values()]))
        self.flat.grad = torch.zeros_like(self.flat)
        self.leaves = [self.flat]
        sizes = [value.numel() for value in values.values()]
        self.parameters = {}
        views = zip(values.items(), self.flat.data.split(sizes), self.flat.grad.split(sizes), strict=True)
        for (key, value), weights, gradients in views:
            self.parameters[key] = nn.Parameter(weights.view(value.shape))
            self.parameters[key].grad = gradients.view(value.shape)
        # Each weight's cast and its gradient. The fp32 gradients that follow come when the activations are gone.
        self.passing_bytes = 4 * len(self.flat)


def kaiming_uniform(shape: Sequence[int], random: np.random.Generator) -> Tensor:
    """As peft and kohya start a factor."""
    bound = math.prod(shape[1:]) ** -0.5
    return torch.from_numpy(random.uniform(-bound, bound, shape)).float()


def _lend(loans: list[_Loan]) -> None:
    for layer, attribute, tensor in loans:
        vars(layer)[attribute] = tensor


def _stacked(shape: torch.Size, parts: int) -> torch.Size:
    return torch.Size((parts * shape[0], *shape[1:]))
