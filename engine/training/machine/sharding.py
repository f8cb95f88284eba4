"""Spreading a full fine-tune's weights, gradients and moments over the processes, with FSDP2."""

from typing import Any

import torch
from torch import Tensor

from ...errors import TagloomError
from ...families.model import Model
from ...settings import TrainSettings
from .hardware import Hardware


def wants_sharding(settings: TrainSettings, hardware: Hardware) -> bool:
    if hardware.team.size == 1 or settings.shard is False or not settings.allows_sharding:
        return False
    on_cards = hardware.device.type == "cuda"
    possible = (
        torch.__version__ >= "2.6"
        and hardware.precision != "fp16"
        and (not on_cards or torch.distributed.is_nccl_available())
    )
    if settings.shard and not possible:
        raise TagloomError("shard needs torch 2.6 or later, and on GPUs also bf16 and Linux. Turn it off.")
    return possible


def shard(model: Model, hardware: Hardware) -> None:
    """It moves each part to the device too."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(hardware.device.type, (hardware.team.size,))
    for module in (*model.blocks(), model.denoiser):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)


def whole(tensor: Any) -> Tensor:
    """On the CPU. If it is sharded, every process must ask for it."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.detach().cpu()


def for_the_leader(tensor: Any) -> Tensor:
    """Whole in the leading process. One that is not sharded stays on its device. Every process must ask for it."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    return tensor.full_tensor().to("cpu" if torch.distributed.get_rank() == 0 else "meta")


def laid_out_like(weight: Any, tensor: Tensor) -> Tensor:
    """A copy of a whole tensor on the weight's device, and sharded if that is."""
    tensor = tensor.to(weight.device, copy=True)
    if not hasattr(weight, "full_tensor") or tensor.shape != weight.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements)
