"""LoRA (Hu et al., 2021), and DoRA (Liu et al., 2024)."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ...errors import TagloomError, blaming
from ...families.parts.layers import as_is, is_compiling
from ...weights.eight_bit import EightBitLinear, wide_weight
from ...weights.listing import list_weights
from ...weights.lora_file import ALPHA, DOWN, MAGNITUDE, PEFT, UP, split_key
from ...weights.reading import read_weights
from .flat import AdaptedLayer, FlatAdapter, TensorKind, kaiming_uniform
from .summed import Summed


class LoraLayer(AdaptedLayer):
    """A frozen layer plus `up(down(x))`. A fused layer holds several LoRAs, one for each equal part of its output."""

    down: Tensor  # [parts * rank, inputs, ...]
    up: Tensor  # [outputs, rank, ...], already scaled by alpha / rank
    magnitude: Tensor | None = None  # DoRA's, [1, inputs, ...]

    def _rescaled(self, x: Tensor) -> Tensor:
        """DoRA scales each column of the weight, which is the same as scaling the input. The norm has no gradient."""
        if self.magnitude is None:
            return x
        with torch.no_grad():
            frozen = wide_weight(self.base, x.device)
            norms = column_norms(frozen + (self.up.flatten(1) @ self.down.flatten(1)).view(frozen.shape))
        # Half precision would round a factor near 1 to 1, but holds its distance from 1 well.
        return x.addcmul(x, (self.magnitude / norms - 1).to(x.dtype))


class LinearLora(LoraLayer):
    def __init__(self, base: nn.Linear, parts: int, like: Tensor, has_magnitude: bool) -> None:
        super().__init__(base, parts)
        self._diagonal = torch.eye(parts, dtype=like.dtype, device=like.device)[:, None, :, None]
        self.can_stack = not (has_magnitude or isinstance(base, EightBitLinear) or base.bias is not None)

    def forward(self, x: Tensor) -> Tensor:
        return self.after(as_is, x)

    def after(self, prepare: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Its output for `prepare(*inputs)`."""
        up = self.up
        if self.parts > 1:
            up = (up.view(self.parts, -1, 1, up.shape[1]) * self._diagonal).view(len(up), -1)
        if self.magnitude is not None:
            inputs = (self._rescaled(prepare(*inputs)),)
            prepare = as_is
        if is_compiling():  # a plain sum, which folds into the next kernel
            x = inputs[0] if prepare is as_is else checkpoint(prepare, *inputs, use_reentrant=False)
            return self.base(x) + functional.linear(functional.linear(x, self.down), up)
        return Summed.apply(self.base, prepare, self.base.weight, self.down, up, *inputs)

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
        x = self._rescaled(x)
        low = functional.conv2d(x, self.down, None, self.base.stride, self.base.padding)
        return self.base(x).add_(functional.conv2d(low, self.up))


class Lora(FlatAdapter):
    @property
    def scale(self) -> float:
        return self.settings.alpha / self.settings.rank

    def kinds(self) -> list[TensorKind]:
        kinds = [TensorKind("down", DOWN), TensorKind("up", UP, self.scale, rate_factor=self.settings.lora_plus)]
        if self.settings.dora:
            kinds.append(TensorKind("magnitude", MAGNITUDE, stays_wide=True, decays=False))
        return kinds

    def shares_projections(self) -> bool:
        return not self.settings.dora  # it scales the input of each projection differently

    def wrap(self, base: nn.Linear | nn.Conv2d, parts: int) -> AdaptedLayer:
        if isinstance(base, nn.Linear):
            return LinearLora(base, parts, self.model.like, self.settings.dora)
        return ConvolutionLora(base, parts)

    def start_values(self, layer: AdaptedLayer, random: np.random.Generator) -> dict[str, Tensor]:
        outputs, inputs, *kernel = layer.base.weight.shape
        rank = self.settings.conv_rank if kernel == [3, 3] else self.settings.rank
        values = {
            DOWN: kaiming_uniform((rank, inputs, *kernel), random),
            UP: torch.zeros(outputs // layer.parts, rank, *[1] * len(kernel)),
        }
        if self.settings.dora:
            values[MAGNITUDE] = column_norms(wide_weight(layer.base, self.model.like.device))
        return values

    def begin(self) -> None:
        if path := self.settings.initial_lora:
            with blaming(path):
                self._start_from(self.model.renamed_lora(read_weights(list_weights(Path(path)))))

    def file_tensors(self) -> dict[str, Tensor]:
        return self._kohya_tensors() if self.model.lora_format == "kohya" else self._peft_tensors()

    def metadata(self) -> dict[str, Any]:
        settings = self.settings
        values = {
            "ss_network_module": "networks.lora",
            "ss_network_dim": settings.rank,
            "ss_network_alpha": settings.alpha,
        }
        if settings.conv_rank:
            alpha = settings.alpha * settings.conv_rank / settings.rank
            values["ss_network_args"] = json.dumps({"conv_dim": settings.conv_rank, "conv_alpha": alpha})
        return values

    def _kohya_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, weight in self.parameters.items():
            dtype = torch.float32 if name.endswith(MAGNITUDE) else torch.float16
            tensors[name] = weight.detach().to("cpu", dtype, copy=True)
            if name.endswith(DOWN):
                tensors[name.replace(DOWN, ALPHA)] = torch.tensor(self.scale * len(weight))
        return tensors

    def _peft_tensors(self) -> dict[str, Tensor]:
        """That format has no alpha, so the scale goes into the up factors."""
        tensors = {}
        for name, weight in self.parameters.items():
            layer, kind = split_key(name)
            scaled = weight * self.scale if kind == UP else weight
            tensors[f"{layer}.{PEFT[kind]}"] = scaled.detach().to("cpu", torch.float16)
        return tensors

    @torch.no_grad()
    def _start_from(self, tensors: dict[str, Tensor]) -> None:
        """Take on the effect of a file's layers, whatever their alpha. Those of a lower rank get room to grow."""
        for key in (key for key in tensors if key.endswith(DOWN)):
            if key not in self.parameters and key.startswith("lora_te"):
                continue  # perhaps a layer that clip skip leaves unread
            down = tensors[key].float()
            up = tensors[key.replace(DOWN, UP)].float()
            own_down = self.parameters.get(key)
            own_up = self.parameters.get(key.replace(DOWN, UP))
            if own_down is None or own_up is None or (own_down[0].numel(), len(own_up)) != (down[0].numel(), len(up)):
                raise TagloomError(f"its layer {key} does not fit this model", "Use the model it was trained on.")
            scale = float(tensors.get(key.replace(DOWN, ALPHA), len(down))) / len(down)
            own_down.flatten(1)[: len(down)] = down.flatten(1)
            own_up.flatten(1)[:, : len(down)] = up.flatten(1) * (scale / self.scale)
        for layer, (name, *_) in self.layers.items():
            key = f"{name}.{MAGNITUDE}"
            if (own := self.parameters.get(key)) is not None:
                change = self.parameters[f"{name}.{UP}"].flatten(1) @ self.parameters[f"{name}.{DOWN}"].flatten(1)
                weight = wide_weight(layer.base, own.device) + self.scale * change.view(layer.base.weight.shape)
                own.copy_(tensors[key].view_as(own) if key in tensors else column_norms(weight))


def column_norms(weight: Tensor) -> Tensor:
    """Along the input axis, as in the paper. That is the one form of DoRA that all the hosts read alike."""
    others = [0, *range(2, weight.dim())]
    return torch.linalg.vector_norm(weight, dim=others, keepdim=True, dtype=torch.float32).clamp(min=1e-12)
