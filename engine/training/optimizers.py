"""The optimizers, their learning rates, and their state as tensors and JSON."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..models.lora_file import MAGNITUDE, UP
from ..settings import TrainSettings
from .hardware import Hardware
from .sharding import laid_out_like, whole

STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "adafactor": 0, "prodigy": 16}  # for each weight
_LEARNT = ("d", "d_max", "d_numerator", "k")  # Prodigy keeps these in its groups


def rate_share(settings: TrainSettings, number: int) -> float:
    """The share of the learning rate at the `number`-th step, counting from 1."""
    if number <= settings.warmup_steps or settings.schedule == "constant":
        return min(1, number / max(settings.warmup_steps, 1))
    assert settings.total_steps
    passed = max(0, number - 1 - settings.warmup_steps) / (settings.total_steps - settings.warmup_steps)
    return 1 - passed if settings.schedule == "linear" else (1 + math.cos(math.pi * passed)) / 2


def make_optimizer(
    parameters: dict[str, Tensor], text_names: set[str], settings: TrainSettings, hardware: Hardware
) -> Optimizer:
    members: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in parameters.items():
        rate = settings.text_encoder_lr if name in text_names else None
        rate = (settings.learning_rate if rate is None else rate) * (settings.lora_plus if name.endswith(UP) else 1)
        members.setdefault((rate, 0 if name.endswith(MAGNITUDE) else settings.weight_decay), []).append(parameter)
    groups: list[Any] = [
        {"params": params, "peak_lr": rate, "weight_decay": decay} for (rate, decay), params in members.items()
    ]
    if settings.optimizer == "adamw":
        if hardware.device.type == "cuda":  # as a tensor, the rate is an input of a CUDA graph and not a constant
            groups = [group | {"lr": torch.zeros((), device=hardware.device), "capturable": True} for group in groups]
        return torch.optim.AdamW(groups, fused=hardware.fuses_optimizer or None)
    if settings.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)
    if settings.optimizer == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups)
    from prodigyopt import Prodigy

    return Prodigy(groups, use_bias_correction=True, safeguard_warmup=True)  # as its authors advise for diffusion


def set_rates(optimizers: Iterable[Optimizer], share: float) -> None:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group["peak_lr"] * share)
        else:
            group["lr"] = group["peak_lr"] * share


def read_state(owners: dict[str, tuple[Optimizer, Tensor]]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`owners` holds, for each weight's name, its optimizer and the tensor that this knows it by."""
    tensors, numbers = {}, {}
    for name, (optimizer, parameter) in owners.items():
        for key, value in optimizer.state[parameter].items():
            if isinstance(value, Tensor):
                # bitsandbytes shares its tables between weights, which a file cannot.
                tensors[f"{name}/{key}"] = whole(value.clone() if key.startswith("qmap") else value).contiguous()
            else:
                numbers[f"{name}/{key}"] = value
    group = optimizer.param_groups[0]
    return tensors, numbers | {key: group[key] for key in _LEARNT if key in group}


def write_state(owners: dict[str, tuple[Optimizer, Tensor]], stored: dict[str, Any]) -> None:
    """Not load_state_dict, which would cast 8-bit moments to the weights' type."""
    for entry, value in stored.items():
        name, _, key = entry.rpartition("/")
        optimizer, parameter = owners[name] if name else next(iter(owners.values()))
        if not name:
            for group in optimizer.param_groups:
                group[key] = value
        elif isinstance(value, Tensor):
            on_host = key == "step" and not optimizer.defaults.get("fused")
            # A copy: the file is mapped into memory, and Windows would refuse to prune it.
            optimizer.state[parameter][key] = value.clone() if on_host else laid_out_like(parameter, value)
        else:
            optimizer.state[parameter][key] = value
