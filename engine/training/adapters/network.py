"""What LoRA, LoKr and LoHa share: each adds a product of small factors to a frozen weight."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...families.parts.layers import has_wide_kernel
from ...weights.frozen_layer import wide_weight
from ...weights.lora_file import ALPHA, MAGNITUDE
from .adapter import SAVED_TYPES
from .dropout import hashed, kept
from .flat import AdaptedLayer, FlatAdapter, TensorKind
from .norms import NORM_KINDS, NormLayer

Factors = dict[str, Tensor]  # by their keys


class FactorLayer(AdaptedLayer):
    magnitude: Tensor | None = None  # DoRA's, [1, inputs, ...]
    mask: Tensor | None = None  # [image, parts * channels]: what dropout leaves of each channel in this pass
    dropout_keys: Tensor | None = None  # [image], for dropout of single values
    channels: int  # that rank dropout picks from, in each part

    def __init__(self, base: Any, parts: int, rank: int, scale: float) -> None:
        super().__init__(base, parts)
        self.rank = rank
        self.scale = scale

    @abstractmethod
    def weight_change(self) -> Tensor:
        """From the lent tensors: scaled, and with any shape of the right size."""

    def rescaled(self, x: Tensor) -> Tensor:
        """DoRA scales each column of the weight, which is the same as scaling the input. The norm has no gradient."""
        if self.magnitude is None:
            return x
        with torch.no_grad():
            frozen = wide_weight(self.base, x.device)
            norms = column_norms(frozen + self.weight_change().view(frozen.shape))
        # Half precision would round a factor near 1 to 1, but holds its distance from 1 well.
        return x.addcmul(x, (self.magnitude / norms - 1).to(x.dtype))

    def masked(self, values: Tensor) -> Tensor:
        if self.mask is None:
            return values
        if isinstance(self.base, nn.Conv2d):
            return values * self.mask[:, :, None, None]
        return (values.reshape(len(self.mask), -1, values.shape[-1]) * self.mask[:, None]).view(values.shape)


class Network(FlatAdapter):
    """kohya's word for such an adapter."""

    @abstractmethod
    def factor_kinds(self) -> list[TensorKind]: ...

    @abstractmethod
    def factor_layer(self, base: nn.Linear | nn.Conv2d, parts: int, rank: int, scale: float) -> FactorLayer: ...

    @abstractmethod
    def start_factors(self, layer: Any, random: np.random.Generator) -> Factors: ...

    @abstractmethod
    def change_norms(self, factors: Factors) -> Tensor:
        """The norms of the unscaled changes, from several layers' factors in stacks."""

    @abstractmethod
    def kohya_arguments(self) -> tuple[str, dict[str, Any]]:
        """The network module that trains the same there, and its own arguments."""

    def kinds(self) -> list[TensorKind]:
        kinds = self.factor_kinds()
        if self.settings.dora:
            kinds.append(TensorKind("magnitude", MAGNITUDE, stays_wide=True, decays=False))
        return kinds + NORM_KINDS if self.settings.train_norms else kinds

    def wrap(self, base: Any, parts: int) -> AdaptedLayer:
        if isinstance(base, nn.LayerNorm | nn.GroupNorm):
            return NormLayer(base)
        settings = self.settings
        rank = settings.conv_rank if has_wide_kernel(base) else settings.rank
        scale = settings.alpha / settings.rank
        if has_wide_kernel(base) and settings.conv_alpha:
            scale = settings.conv_alpha / rank
        return self.factor_layer(base, parts, rank, scale)

    def start_values(self, layer: AdaptedLayer, random: np.random.Generator) -> dict[str, Tensor]:
        if isinstance(layer, NormLayer):
            return {kind.key: torch.zeros(layer.base.weight.shape) for kind in NORM_KINDS}
        values = self.start_factors(layer, random)
        if self.settings.dora:
            values[MAGNITUDE] = column_norms(wide_weight(layer.base, self.model.like.device))
        return values

    @cached_property
    def factor_layers(self) -> dict[str, FactorLayer]:
        """By name. The parts of a fused layer share it."""
        return {name: layer for layer, names in self.layers.items() if isinstance(layer, FactorLayer) for name in names}

    def factors(self, name: str) -> Factors:
        keys = (kind.key for kind in self.factor_kinds())
        return {key: self.parameters[f"{name}.{key}"].data for key in keys if f"{name}.{key}" in self.parameters}

    @contextmanager
    def bound(self) -> Iterator[None]:
        self._masked: list[FactorLayer] = []
        try:
            with super().bound():
                yield
        finally:
            for layer in self._masked:
                vars(layer).update(mask=None, dropout_keys=None)

    def drop_out(self, keys: Tensor) -> None:
        """All masks are drawn at once, in a few kernels."""
        settings = self.settings
        layers = self._masked = list(dict.fromkeys(self.factor_layers.values()))
        if settings.rank_dropout or settings.module_dropout:
            widths = [layer.parts * layer.channels for layer in layers]
            modules = kept(keys, len(self.factor_layers), settings.module_dropout, salt=1)[:, self._channel_owners]
            masks = (modules & kept(keys, sum(widths), settings.rank_dropout, salt=2)).to(self.model.like.dtype)
            for layer, mask in zip(layers, (masks * self.rank_dropout_gain()).split(widths, 1), strict=True):
                vars(layer)["mask"] = mask.contiguous()
        if settings.network_dropout:
            for layer, own in zip(layers, hashed(keys, len(layers), salt=3).T.contiguous(), strict=True):
                vars(layer)["dropout_keys"] = own

    def rank_dropout_gain(self) -> float:
        return 1

    @cached_property
    def _channel_owners(self) -> Tensor:
        counts = torch.tensor([layer.channels for layer in self.factor_layers.values()], device="cpu")
        return torch.repeat_interleave(counts).to(self.flat.device)

    @torch.no_grad()
    def constrain(self) -> None:
        """kohya's scale_weight_norms. The factors of a layer shrink alike."""
        if not (limit := self.settings.max_weight_norm):
            return
        for scale, alike in self._alike_layers:
            stacks = {key: torch.stack([factors[key] for factors in alike]) for key in alike[0]}
            ratios = (limit / (scale * self.change_norms(stacks))).clamp(max=1) ** (1 / len(stacks))
            for key, stack in stacks.items():
                shrunk = stack * ratios.view(-1, *[1] * (stack.dim() - 1))
                torch._foreach_copy_([factors[key] for factors in alike], shrunk.unbind())

    @cached_property
    def _alike_layers(self) -> list[tuple[float, list[Factors]]]:
        groups: dict[tuple[float, str], list[Factors]] = {}
        for name, layer in self.factor_layers.items():
            factors = self.factors(name)
            shapes = repr({key: factor.shape for key, factor in factors.items()})
            groups.setdefault((layer.scale, shapes), []).append(factors)
        return [(scale, alike) for (scale, _), alike in groups.items()]

    @property
    def saved_type(self) -> torch.dtype:
        return SAVED_TYPES[self.settings.save_precision or "fp16"]

    def file_tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for name, weight in self.parameters.items():
            dtype = torch.float32 if name.endswith(MAGNITUDE) else self.saved_type
            tensors[name] = weight.detach().to("cpu", dtype, copy=True)
        for name, layer in self.factor_layers.items():
            tensors[f"{name}.{ALPHA}"] = torch.tensor(layer.scale * layer.rank)
        return tensors

    def neutral_values(self, kind: TensorKind) -> Tensor | None:
        if kind.key != MAGNITUDE:
            return super().neutral_values(kind)
        weights = (wide_weight(layer.base, self.flat.device) for layer in self.layers_with(kind))
        return torch.cat([column_norms(weight).flatten() for weight in weights])

    def metadata(self) -> dict[str, Any]:
        settings = self.settings
        module, arguments = self.kohya_arguments()
        if settings.conv_rank:
            alpha = settings.conv_alpha or settings.alpha * settings.conv_rank / settings.rank
            arguments |= {"conv_dim": settings.conv_rank, "conv_alpha": alpha}
        shared = {
            "rank_dropout": settings.rank_dropout,
            "module_dropout": settings.module_dropout,
            "train_norm": settings.train_norms,
        }
        arguments |= {name: value for name, value in shared.items() if value}
        if settings.dora:
            arguments |= {"dora_wd": True, "wd_on_output": False}
        values = {
            "ss_network_module": module,
            "ss_network_dim": settings.rank,
            "ss_network_alpha": settings.alpha,
            "ss_network_dropout": settings.network_dropout or None,
            "ss_scale_weight_norms": settings.max_weight_norm or None,
        }
        if arguments:
            return values | {"ss_network_args": json.dumps(arguments)}
        return values


def column_norms(weight: Tensor) -> Tensor:
    """Along the input axis, as in the paper. That is the one form of DoRA that all the hosts read alike."""
    others = [0, *range(2, weight.dim())]
    return torch.linalg.vector_norm(weight, dim=others, keepdim=True, dtype=torch.float32).clamp(min=1e-12)


def product_norms(first: Tensor, second: Tensor) -> Tensor:
    """Of each `first @ second` in two stacks, without making those large matrices."""
    first = first.flatten(2)
    second = second.flatten(2)
    return ((first.mT @ first) * (second @ second.mT)).sum((1, 2)).clamp(min=0).sqrt()
