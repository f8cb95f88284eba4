"""What the families' blocks are written in. Each piece keeps as little as it can for the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...weights.frozen_layer import joined
from .fp16 import for_layers

QKV = ("to_q", "to_k", "to_v")
Rotation = tuple[Tensor, Tensor]  # cosines and signed sines of rotary positions, [token, 1, width]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
Fused = dict[str, tuple[str, int]]  # for a layer's path, that of the layer that it is now a part of, and which part
_RMS_NORM_WIDENS = torch.__version__ >= "2.6"  # before, it squared in fp16, which overflows from 256 up


def is_compiling() -> bool:
    return hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def project(layer: Any, prepare: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`layer(prepare(*inputs))`, for a norm or an activation that is cheap enough to compute twice.

    An adapted layer may then keep the inputs, which are kept anyway, in place of the prepared tensor.
    """
    if hasattr(layer, "after") and not getattr(prepare, "learns", False):
        return layer.after(prepare, *inputs)
    return layer(prepare(*inputs))


def project_each(
    attention: Any, names: Sequence[str], prepare: Callable[..., Tensor], *inputs: Tensor
) -> Sequence[Tensor]:
    """By the layers of those names, or by the one that `fuse` made of them."""
    if hasattr(attention, fused_name := "_".join(names)):
        return project(getattr(attention, fused_name), prepare, *inputs).chunk(len(names), -1)
    x = prepare(*inputs)
    return [getattr(attention, name)(x) for name in names]


def fuse(network: nn.Module, path: str, names: Sequence[str]) -> Fused:
    """One layer in place of several of one shape that read the same input."""
    attention = network.get_submodule(path)
    whole = joined([getattr(attention, name) for name in names])
    for name in names:
        delattr(attention, name)
    fused_name = "_".join(names)
    setattr(attention, fused_name, whole)
    return {f"{path}.{name}": (f"{path}.{fused_name}", part) for part, name in enumerate(names)}


def as_is(x: Tensor) -> Tensor:
    return x


def modulated_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Adaptive layer norm (Peebles and Xie, 2023)."""
    normalised = functional.layer_norm(x, x.shape[-1:], eps=1e-6)
    return torch.addcmul(shift, for_layers(normalised, scale), 1 + scale)


def scaled_rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    return for_layers(_rms_norm(x, None, 1e-5), scale) * scale


def swiglu(gate: Tensor, x: Tensor) -> Tensor:
    """Shazeer, 2020."""
    return functional.silu(gate) * x


def in_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, token, heads, width]."""
    return x.unflatten(-1, (heads, -1))


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    if not hasattr(functional, "rms_norm"):
        return norm(x)
    return _rms_norm(x, norm.weight.to(x.dtype), norm.eps)


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if x.dtype != torch.float16 or _RMS_NORM_WIDENS:
        return functional.rms_norm(x, x.shape[-1:], weight, eps)
    normalised = functional.rms_norm(x.float(), x.shape[-1:], None, eps).half()
    return normalised if weight is None else normalised * weight


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """From [batch, token, heads, width] to [batch, token, heads * width]."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


def like_an_output(x: Tensor) -> Tensor:
    """The first block's input, as no view and with a gradient. Else that block would be compiled apart."""
    if torch.is_grad_enabled():
        return x.clone().requires_grad_()
    return x


def has_wide_kernel(layer: Any) -> bool:
    return layer.weight.shape[2:].numel() > 1
