"""From a row of the optimizers' table to an optimizer."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import TagloomError
from ...settings import TrainSettings
from ..adapters.adapter import WeightRole
from ..machine.hardware import Hardware


def make_optimizer(
    parameters: Mapping[str, Tensor], roles: Mapping[str, WeightRole], settings: TrainSettings, hardware: Hardware
) -> Optimizer:
    spec = settings.optimizer_spec
    members: dict[tuple[float, float, bool], list[Tensor]] = {}
    for name, parameter in parameters.items():
        is_apart = spec.groups_by_network and roles[name].of_text_encoder
        members.setdefault((*_rate_and_decay(roles[name], settings), is_apart), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": params, "peak_lr": rate, "weight_decay": decay} for (rate, decay, _), params in members.items()
    ]
    arguments = spec.arguments | settings.optimizer_arguments
    if spec.native and hardware.fuses_optimizer:
        arguments["fused"] = True
    if spec.native and hardware.device.type == "cuda":
        for group in groups:  # as a tensor, the rate is an input of a CUDA graph and not a constant
            group |= {"lr": torch.zeros((), device=hardware.device), "capturable": True}
    constructor = resolve_name(spec.constructor)
    try:
        optimizer = constructor(groups, **arguments)
    except (ValueError, TypeError, IndexError) as error:
        raise TagloomError(f"{settings.optimizer} refuses its arguments: {error}", "Change optimizer_args.") from None
    if spec.averages:
        optimizer.train()
    return optimizer


def _rate_and_decay(role: WeightRole, settings: TrainSettings) -> tuple[float, float]:
    rate = settings.learning_rate
    if role.of_text_encoder and settings.text_encoder_lr is not None:
        rate = settings.text_encoder_lr
    return rate * role.rate_factor, settings.decay if role.decays else 0
