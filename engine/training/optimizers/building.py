"""From a row of the optimizers' table to an optimizer."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...settings import TrainSettings
from ..adapters.adapter import WeightRole
from ..machine.hardware import Hardware


def make_optimizer(
    parameters: Mapping[str, Tensor], roles: Mapping[str, WeightRole], settings: TrainSettings, hardware: Hardware
) -> Optimizer:
    members: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in parameters.items():
        members.setdefault(_rate_and_decay(roles[name], settings), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": params, "peak_lr": rate, "weight_decay": decay} for (rate, decay), params in members.items()
    ]
    spec = settings.optimizer_spec
    arguments = dict(spec.arguments)
    if spec.native and hardware.fuses_optimizer:
        arguments["fused"] = True
    if spec.native and hardware.device.type == "cuda":
        for group in groups:  # as a tensor, the rate is an input of a CUDA graph and not a constant
            group |= {"lr": torch.zeros((), device=hardware.device), "capturable": True}
    return resolve_name(spec.constructor)(groups, **arguments)


def _rate_and_decay(role: WeightRole, settings: TrainSettings) -> tuple[float, float]:
    rate = settings.learning_rate
    if role.of_text_encoder and settings.text_encoder_lr is not None:
        rate = settings.text_encoder_lr
    return rate * role.rate_factor, settings.weight_decay if role.decays else 0
