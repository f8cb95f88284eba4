"""LoRA (Hu et al., 2021), and DoRA (Liu et al., 2024)."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ...errors import blaming
from ...families.parts.layers import as_is, is_compiling
from ...settings import TrainSettings
from ...weights.frozen_layer import is_plain, weight_shape, wide_weight
from ...weights.listing import list_weights
from ...weights.lora_file import DOWN, MAGNITUDE, PEFT, UP, split_key
from ...weights.reading import read_weights
from .dropout import kept
from .flat import TensorKind, kaiming_uniform
from .network import FactorLayer, Factors, Network, column_norms, product_norms
from .stored_lora import stored_layers
from .summed import Summed


class LoraLayer(FactorLayer):
    """A frozen layer plus `up(down(x))`. A fused layer holds several LoRAs, one for each equal part of its output."""

    down: Tensor  # [parts * rank, inputs, ...]
    up: Tensor  # [outputs, rank, ...], already scaled by the linear layers' alpha / rank

    def __init__(self, base: Any, parts: int, rank: int, scale: float, settings: TrainSettings) -> None:
        super().__init__(base, parts, rank, scale)
        self.channels = rank
        self._dropout = settings.network_dropout
        self._own_scale = scale / (settings.alpha / settings.rank) if settings.conv_alpha else 1

    def scaled_up(self) -> Tensor:
        return self.up if self._own_scale == 1 else self.up * self._own_scale

    def weight_change(self) -> Tensor:
        return self.scaled_up().flatten(1) @ self.down.flatten(1)

    def masked(self, values: Tensor) -> Tensor:
        values = super().masked(values)
        if (keys := self.dropout_keys) is None:
            return values
        mask = kept(keys, values.numel() // len(keys), self._dropout).view(values.shape)
        return values * mask / (1 - self._dropout)


class LinearLora(LoraLayer):
    def __init__(self, base: Any, parts: int, rank: int, scale: float, settings: TrainSettings, like: Tensor) -> None:
        super().__init__(base, parts, rank, scale, settings)
        self._diagonal = torch.eye(parts, device=like.device).to(like.dtype)[:, None, :, None]
        self.can_stack = is_plain(base) and base.bias is None and not (settings.dora or settings.drops_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.after(as_is, x)

    def after(self, prepare: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Its output for `prepare(*inputs)`."""
        up = self.up
        if self.parts > 1:
            up = (up.view(self.parts, -1, 1, up.shape[1]) * self._diagonal).view(len(up), -1)
        if self.magnitude is not None:
            inputs = (self.rescaled(prepare(*inputs)),)
            prepare = as_is
        if is_compiling():  # a plain sum, which folds into the next kernel
            if prepare is as_is:
                x = inputs[0]
            else:
                x = checkpoint(prepare, *inputs, use_reentrant=False)
            return self.base(x) + functional.linear(self.masked(functional.linear(x, self.down)), up)
        return Summed.apply(self, prepare, self.base.weight, self.down, up, *inputs)

    @staticmethod
    def stacked_forward(layers: Sequence["LinearLora"], weights: Tensor, rows: Tensor) -> Tensor:
        """[layer, row, output], for layers of one shape whose frozen `weights` are stacked."""
        downs = torch.cat([layer.down for layer in layers])
        ups = torch.stack([layer.up for layer in layers])
        low = (rows @ downs.T).unflatten(1, (len(layers), -1)).transpose(0, 1)
        frozen = functional.linear(rows, weights.flatten(0, 1)).unflatten(1, (len(layers), -1)).transpose(0, 1)
        return torch.baddbmm(frozen, low, ups.mT)


class ConvolutionLora(LoraLayer):
    def forward(self, x: Tensor) -> Tensor:
        x = self.rescaled(x)
        low = functional.conv2d(x, self.down, None, self.base.stride, self.base.padding)
        return self.base(x).add_(functional.conv2d(self.masked(low), self.scaled_up()))


class Lora(Network):
    def factor_kinds(self) -> list[TensorKind]:
        settings = self.settings
        up = TensorKind("up", UP, settings.alpha / settings.rank, rate_factor=settings.lora_plus, neutral=0)
        return [TensorKind("down", DOWN), up]

    def shares_projections(self) -> bool:
        return not self.settings.dora  # it scales the input of each projection differently

    def factor_layer(self, base: nn.Linear | nn.Conv2d, parts: int, rank: int, scale: float) -> FactorLayer:
        if isinstance(base, nn.Linear):
            return LinearLora(base, parts, rank, scale, self.settings, self.model.like)
        return ConvolutionLora(base, parts, rank, scale, self.settings)

    def start_factors(self, layer: Any, random: np.random.Generator) -> Factors:
        outputs, inputs, *kernel = weight_shape(layer.base)
        return {
            DOWN: kaiming_uniform((layer.rank, inputs, *kernel), random),
            UP: torch.zeros(outputs // layer.parts, layer.rank, *[1] * len(kernel)),
        }

    def change_norms(self, factors: Factors) -> Tensor:
        return product_norms(factors[UP], factors[DOWN])

    def rank_dropout_gain(self) -> float:
        return 1 / (1 - self.settings.rank_dropout)

    def kohya_arguments(self) -> tuple[str, dict[str, Any]]:
        ratio = self.settings.lora_plus
        return "networks.lora", {} if ratio == 1 else {"loraplus_lr_ratio": ratio}

    def begin(self) -> None:
        if path := self.settings.initial_lora:
            with blaming(path):
                self._start_from(self.model.renamed_lora(read_weights(list_weights(Path(path)))))

    def file_tensors(self) -> dict[str, Tensor]:
        if self.model.lora_format == "kohya":
            return super().file_tensors()
        return self._peft_tensors()

    def from_file(self, key: str, tensors: dict[str, Tensor]) -> Tensor:
        layer, kind = split_key(key)
        is_scaled = kind == UP and self.model.lora_format != "kohya"
        if is_scaled:
            return tensors[key].float() / self.factor_layers[layer].scale
        return tensors[key]

    def _peft_tensors(self) -> dict[str, Tensor]:
        """That format has no alpha, so the scale goes into the up factors."""
        tensors = {}
        for name, weight in self.parameters.items():
            layer, kind = split_key(name)
            scaled = weight * self.factor_layers[layer].scale if kind == UP else weight
            dtype = torch.float32 if kind == MAGNITUDE else self.saved_type
            tensors[f"{layer}.{PEFT.get(kind, kind)}"] = scaled.detach().to("cpu", dtype, copy=True)
        return tensors

    @torch.no_grad()
    def _start_from(self, tensors: dict[str, Tensor]) -> None:
        """Take on the effect of a file's layers, whatever their alpha. Those of a lower rank get room to grow."""
        for stored in stored_layers(tensors, self.factor_layers):
            layer = self.factor_layers[stored.name]
            outputs, *inputs = weight_shape(layer.base)
            stored.check_fits((outputs // layer.parts, *inputs))
            rank = len(stored.down)
            own_down = self.parameters[f"{stored.name}.{DOWN}"].flatten(1)
            own_up = self.parameters[f"{stored.name}.{UP}"].flatten(1)
            own_down[:rank] = stored.down
            own_up[:, :rank] = stored.up * (stored.scale / layer.scale)
        for name, layer in self.factor_layers.items():
            key = f"{name}.{MAGNITUDE}"
            if (own := self.parameters.get(key)) is not None:
                change = self.parameters[f"{name}.{UP}"].flatten(1) @ self.parameters[f"{name}.{DOWN}"].flatten(1)
                weight = wide_weight(layer.base, own.device) + layer.scale * change.view(weight_shape(layer.base))
                own.copy_(tensors[key].view_as(own) if key in tensors else column_norms(weight))
