"""Giving a network that was built without weights its stored ones."""

import hashlib
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import TagloomError
from .storage import QuantisedLinear, Storage

Named = Iterable[tuple[str, Tensor]]


def fill(
    network: nn.Module,
    named: Named,
    device: torch.device,
    dtype: torch.dtype,
    storages: Mapping[str, Storage] = MappingProxyType({}),
    in_ram: tuple[str, ...] = (),
) -> None:
    """One tensor at a time, since the whole might not fit.

    `storages` is for linear layers, by their paths. Matrices whose names start as in `in_ram` stay there.
    """
    expected = network.state_dict()
    tensors = {}
    for name, tensor in named:
        if tensor.numel() != expected[name].numel():
            raise TagloomError(f"its {name} has an unusual size", "Pick another model.")
        tensor = tensor.to(device, dtype, copy=True).reshape(expected[name].shape).contiguous()
        path, _, kind = name.rpartition(".")
        if kind == "weight" and path in storages:
            plain: Any = network.get_submodule(path)
            layer = QuantisedLinear.of(storages[path], tensor, plain.bias)
            parent, _, child = path.rpartition(".")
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
