"""The UNet's blocks: diffusers' layers and mathematics, with less kept for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_input

from ...weights.frozen_layer import is_plain
from ..parts.layers import QKV, attend, in_heads, project, project_each


def transformer_block(
    block: Any,
    x: Tensor,
    encoder_hidden_states: Tensor | tuple[Tensor, Tensor],
    encoder_attention_mask: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """It gets the text's states, or else its keys and values."""
    own = block.attn1
    query, key, value = (in_heads(part, own.heads) for part in project_each(own, QKV, block.norm1, x))
    x = x + own.to_out[0](attend(query, key, value))
    cross = block.attn2
    text = encoder_hidden_states
    if isinstance(text, tuple):
        keys, values = text
    else:
        keys, values = (cross.to_k(text), cross.to_v(text))
    query, key, value = (in_heads(part, cross.heads) for part in (project(cross.to_q, block.norm2, x), keys, values))
    if encoder_attention_mask is None:
        mask = None
    else:
        mask = encoder_attention_mask[:, None].to(query.dtype)
    x = x + cross.to_out[0](attend(query, key, value, mask))
    return x + project(block.ff.net[2], _geglu, project(block.ff.net[0].proj, block.norm3, x))


def _geglu(x: Tensor) -> Tensor:
    values, gates = x.chunk(2, -1)
    return values * functional.gelu(gates)


def resnet_block(block: Any, activate: Callable[..., Tensor], x: Tensor, time: Tensor, *_: Any, **__: Any) -> Tensor:
    """`activate` is `norm_silu`, perhaps compiled. Whole ResNets come in too many widths to repay compiling."""

    def activated(norm: nn.GroupNorm, x: Tensor) -> Tensor:
        function = activate if x.requires_grad else norm_silu
        # As views, the weights are not parameters, for whose every width the compiler would start anew.
        return function(x, norm.weight[:], norm.bias[:], norm.num_groups, norm.eps)

    hidden = _convolve(block.conv1, activated(block.norm1, x))
    hidden = hidden + block.time_emb_proj(functional.silu(time))[:, :, None, None]
    hidden = _convolve(block.conv2, activated(block.norm2, hidden))
    if block.conv_shortcut is None:
        return hidden + x
    return hidden + _convolve(block.conv_shortcut, x)


def is_plain_resnet(block: Any) -> bool:
    return block.time_embedding_norm == "default" and block.output_scale_factor == 1 and not (block.up or block.down)


def norm_silu(x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    return functional.silu(functional.group_norm(x, groups, weight, bias, eps))


def _convolve(layer: Any, x: Tensor) -> Tensor:
    if isinstance(layer, nn.Conv2d) and is_plain(layer) and not layer.weight.requires_grad:
        return _FrozenConvolution.apply(x, layer.weight, layer.bias, layer.padding)
    return layer(x)


class _FrozenConvolution(torch.autograd.Function):
    """Autograd by itself would keep the input, which only the weight's gradient needs."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
        context.save_for_backward(weight)
        context.shape = x.shape
        context.padding = padding
        return functional.conv2d(x, weight, bias, padding=padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (weight,) = context.saved_tensors
        return conv2d_input(context.shape, weight, gradient, padding=context.padding), None, None, None
