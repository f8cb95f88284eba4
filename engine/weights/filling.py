"""Giving a network that was built without weights its stored ones."""

import hashlib
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from ..errors import TagloomError
from .eight_bit import EightBitLinear

Named = Iterable[tuple[str, Tensor]]


def fill(
    network: nn.Module,
    named: Named,
    device: torch.device,
    dtype: torch.dtype,
    eight_bit: Collection[str] = (),
    in_ram: tuple[str, ...] = (),
) -> None:
    """One tensor at a time, since the whole might not fit.

    The linear layers at the paths in `eight_bit` get 8 bits. Matrices whose names start as in `in_ram` stay there.
    """
    expected = network.state_dict()
    tensors = {}
    for name, tensor in named:
        if tensor.numel() != expected[name].numel():
            raise TagloomError(f"its {name} has an unusual size", "Pick another model.")
        tensor = tensor.to(device, dtype, copy=True).reshape(expected[name].shape).contiguous()
        if name.endswith(".weight") and (path := name.removesuffix(".weight")) in eight_bit:
            parent, _, child = path.rpartition(".")
            layer = EightBitLinear.of(
                tensor, network.get_parameter(f"{path}.bias") if f"{path}.bias" in expected else None
            )
            setattr(network.get_submodule(parent), child, layer)
            tensor = layer.weight
        if tensor.dim() > 1 and name.startswith(in_ram):
            tensor.data = tensor.data.cpu()
        tensors[name] = tensor
    network.load_state_dict(tensors, assign=True)
    network.requires_grad_(False).eval()  # afterwards: torch 2.1 makes what it assigns trainable


def tensors_digest(start: str, named: Named) -> str:
    digest = hashlib.sha256(start.encode())
    for _, tensor in named:
        digest.update(tensor.float().contiguous().numpy().data)
    return digest.hexdigest()[:16]
