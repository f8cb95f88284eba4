"""Giving a network that was built without weights its stored ones."""

import hashlib
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from ..errors import TagloomError
from .eight_bit import EightBitLinear

Named = Iterable[tuple[str, Tensor]]


def fill(
    network: nn.Module, named: Named, device: torch.device, dtype: torch.dtype, narrow: Collection[str] = ()
) -> None:
    """The linear layers at the paths in `narrow` get eight bits, one at a time: the whole might not fit otherwise."""
    expected = network.state_dict()
    tensors = {}
    for name, tensor in named:
        if tensor.numel() != expected[name].numel():
            raise TagloomError(f"its {name} has an unusual size", "Pick another model.")
        tensors[name] = tensor.to(device, dtype, copy=True).reshape(expected[name].shape).contiguous()
        if name.endswith(".weight") and (path := name.removesuffix(".weight")) in narrow:
            parent, _, child = path.rpartition(".")
            layer = EightBitLinear(tensors[name], f"{path}.bias" in expected)
            setattr(network.get_submodule(parent), child, layer)
            tensors[name] = layer.weight
    network.load_state_dict(tensors, assign=True)
    network.requires_grad_(False).eval()  # afterwards: torch 2.1 makes what it assigns trainable


def tensors_digest(start: str, named: Named) -> str:
    digest = hashlib.sha256(start.encode())
    for _, tensor in named:
        digest.update(tensor.float().contiguous().numpy().data)
    return digest.hexdigest()[:16]
