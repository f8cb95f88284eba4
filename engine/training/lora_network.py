"""All of a model's LoRA layers, with their weights end to end in one buffer: one cast and one gradient serve all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import TagloomError
from ..models.lora_file import ALPHA, DOWN, MAGNITUDE, PEFT, UP
from ..randomness import generator
from ..settings.training import LoraSettings
from .lora import ConvolutionLora, LinearLora, Lora, column_norms

Targets = dict[str, tuple[nn.Module, str]]


class LoraNetwork:
    def __init__(self, targets: Targets, settings: LoraSettings, seed: int) -> None:
        self.scale = settings.alpha / settings.rank
        self._layers = _attach(targets)
        self._kinds = (DOWN, UP, MAGNITUDE) if settings.dora else (DOWN, UP)
        starts = {
            f"{name}.{kind}": _start(kind, layer, settings, seed, name)
            for kind in self._kinds
            for layer, names in self._layers.items()
            for name in names
        }
        weight = next(iter(self._layers)).like
        self._dtype, sizes = weight.dtype, [start.numel() for start in starts.values()]
        self.flat = nn.Parameter(torch.cat([start.flatten() for start in starts.values()]).to(weight.device))
        self.flat.grad = torch.zeros_like(self.flat)
        self.parameters: dict[str, nn.Parameter] = {}  # views of `flat`, under their names in a file
        for (name, start), values, gradients in zip(
            starts.items(), self.flat.data.split(sizes), self.flat.grad.split(sizes), strict=True
        ):
            self.parameters[name] = nn.Parameter(values.view(start.shape))
            self.parameters[name].grad = gradients.view(start.shape)
        # For each kind, each layer's shape, with the parts of a fused layer stacked.
        self._shapes = [
            [_stacked(starts[f"{names[0]}.{kind}"].shape, len(names)) for names in self._layers.values()]
            for kind in self._kinds
        ]
        self._sizes = [[shape.numel() for shape in shapes] for shapes in self._shapes]

    @contextmanager
    def bound(self) -> Iterator[None]:
        """The layers hold their weights within this. It must span the backward pass too, for checkpointing."""
        downs, ups, *magnitudes = self.flat.split(list(map(sum, self._sizes)))
        wholes = [downs.to(self._dtype), (ups * self.scale if self.scale != 1 else ups).to(self._dtype), *magnitudes]
        names = ("down", "up", "magnitude")[: len(wholes)]
        for name, whole, shapes, sizes in zip(names, wholes, self._shapes, self._sizes, strict=True):
            for layer, piece, shape in zip(self._layers, whole.split(sizes), shapes, strict=True):
                vars(layer)[name] = piece.view(shape)
        try:
            yield
        finally:  # a lent weight would keep this pass's autograd graph alive
            for layer in self._layers:
                for name in names:
                    del vars(layer)[name]

    def tensors(self) -> dict[str, Tensor]:
        """As a file in kohya's format holds them."""
        tensors = {}
        for name, weight in self.parameters.items():
            dtype = torch.float32 if name.endswith(MAGNITUDE) else torch.float16
            tensors[name] = weight.detach().to("cpu", dtype, copy=True)
            if name.endswith(DOWN):
                tensors[name.replace(DOWN, ALPHA)] = torch.tensor(self.scale * len(weight))
        return tensors

    def peft_tensors(self) -> dict[str, Tensor]:
        """That format has no alpha, so the scale goes into the up factors."""
        scaled = (
            (name, weight * self.scale if name.endswith(UP) else weight) for name, weight in self.parameters.items()
        )
        return {
            name.replace(DOWN, PEFT[DOWN]).replace(UP, PEFT[UP]): t.detach().to("cpu", torch.float16)
            for name, t in scaled
        }

    @torch.no_grad()
    def start_from(self, tensors: dict[str, Tensor]) -> None:
        """Take on the effect of a file's layers, whatever their alpha. Those of a lower rank get room to grow."""
        for key in (key for key in tensors if key.endswith(DOWN)):
            if key not in self.parameters and key.startswith("lora_te"):
                continue  # perhaps a layer that clip skip leaves unread
            down, up = tensors[key].float(), tensors[key.replace(DOWN, UP)].float()
            own_down, own_up = (self.parameters.get(key.replace(DOWN, kind)) for kind in (DOWN, UP))
            if own_down is None or own_up is None or (own_down[0].numel(), len(own_up)) != (down[0].numel(), len(up)):
                raise TagloomError(f"its layer {key} does not fit this model", "Use the model it was trained on.")
            scale = float(tensors.get(key.replace(DOWN, ALPHA), len(down))) / len(down)
            own_down.flatten(1)[: len(down)] = down.flatten(1)
            own_up.flatten(1)[:, : len(down)] = up.flatten(1) * (scale / self.scale)
        for layer, (name, *_) in self._layers.items():
            if (own := self.parameters.get(key := f"{name}.{MAGNITUDE}")) is not None:
                down, up = (self.parameters[f"{name}.{kind}"].flatten(1) for kind in (DOWN, UP))
                weight = layer.base.weight + self.scale * (up @ down).view_as(layer.base.weight)
                own.copy_(tensors[key].view_as(own) if key in tensors else column_norms(weight))


def _attach(targets: Targets) -> dict[Lora, list[str]]:
    places: dict[tuple[nn.Module, str], list[str]] = {}
    for name, place in targets.items():
        places.setdefault(place, []).append(name)
    layers: dict[Lora, list[str]] = {}
    for (network, path), names in places.items():
        parent, _, child = path.rpartition(".")
        base: Any = network.get_submodule(path)
        layer = (LinearLora if isinstance(base, nn.Linear) else ConvolutionLora)(base, len(names))
        setattr(network.get_submodule(parent), child, layer)
        layers[layer] = names
    return layers


def _start(kind: str, layer: Lora, settings: LoraSettings, seed: int, name: str) -> Tensor:
    outputs, *inputs = layer.base.weight.shape
    rank = settings.conv_rank if inputs[1:] == [3, 3] else settings.rank
    if kind == MAGNITUDE:
        return column_norms(layer.base.weight).cpu()
    if kind == UP:
        return torch.zeros(outputs // layer.parts, rank, *[1] * (len(inputs) - 1))
    bound = layer.base.weight[0].numel() ** -0.5  # Kaiming uniform, as in peft and kohya
    return torch.from_numpy(generator(seed, "lora", name).uniform(-bound, bound, (rank, *inputs))).float()


def _stacked(shape: torch.Size, parts: int) -> torch.Size:
    return torch.Size((parts * shape[0], *shape[1:]))
