"""An optimizer's state as tensors and JSON."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...settings.optimizers import OptimizerSpec
from ..machine.sharding import laid_out_like

# For each weight's name, its optimizer and the tensor that this knows it by.
Owners = dict[str, tuple[Optimizer, Tensor]]


_IN_GROUP = "group."  # before a key, under the name of the group's first weight
_SET_BY_TAGLOOM = ("params", "lr", "peak_lr", "weight_decay")


def read_state(owners: Owners, spec: OptimizerSpec) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors stay on their device."""
    tensors = {}
    numbers = {}
    for name, (optimizer, parameter) in owners.items():
        state = dict(optimizer.state[parameter])
        if spec.has_group_state:
            for key, value in _group_led_by(optimizer, parameter).items():
                if key not in _SET_BY_TAGLOOM and not isinstance(value, tuple):
                    state[_IN_GROUP + key] = value
        for key, value in state.items():
            if isinstance(value, Tensor):
                # bitsandbytes shares its tables between weights, which a file cannot.
                tensors[f"{name}/{key}"] = value.clone() if key.startswith("qmap") else value
            else:
                numbers[f"{name}/{key}"] = value
    return tensors, numbers


def _group_led_by(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    return next((group for group in optimizer.param_groups if group["params"][0] is parameter), {})


def write_state(owners: Owners, stored: Iterable[tuple[str, Any]]) -> None:
    """Not load_state_dict, which would cast 8-bit moments to the weights' type."""
    for entry, value in stored:
        name, _, key = entry.rpartition("/")
        optimizer, parameter = owners[name] if name else next(iter(owners.values()))
        if key.startswith(_IN_GROUP):
            own = value
            if isinstance(value, Tensor):
                own = laid_out_like(parameter, value)
            _group_led_by(optimizer, parameter)[key.removeprefix(_IN_GROUP)] = own
        elif not name:  # as states of format 2 hold Prodigy's
            for group in optimizer.param_groups:
                group[key] = value
        elif isinstance(value, Tensor):
            on_host = key == "step" and not optimizer.defaults.get("fused")
            optimizer.state[parameter][key] = value if on_host else laid_out_like(parameter, value)
        else:
            optimizer.state[parameter][key] = value
