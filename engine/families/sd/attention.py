"""Self-attention with one projection in place of three, which saves a third of a LoRA's kernels there."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

FUSED = "to_qkv"
PARTS = ("to_q", "to_k", "to_v")


def fuse(attention: Any) -> None:
    weight = torch.cat([getattr(attention, part).weight for part in PARTS])
    projection = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    projection.weight = nn.Parameter(weight, requires_grad=False)
    for part in PARTS:
        delattr(attention, part)
    setattr(attention, FUSED, projection)
    attention.set_processor(_FusedProcessor())


class _FusedProcessor:
    def __call__(self, attention: Any, x: Tensor, **_: Any) -> Tensor:
        q, k, v = (
            part.transpose(1, 2) for part in attention.to_qkv(x).unflatten(-1, (3, attention.heads, -1)).unbind(2)
        )
        return attention.to_out[0](functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
