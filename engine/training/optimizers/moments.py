"""An optimizer's state as tensors and JSON."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...settings.optimizers import OptimizerSpec
from ..machine.sharding import laid_out_like, whole

# For each weight's name, its optimizer and the tensor that this knows it by.
Owners = dict[str, tuple[Optimizer, Tensor]]


def read_state(owners: Owners, spec: OptimizerSpec) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors = {}
    numbers = {}
    for name, (optimizer, parameter) in owners.items():
        for key, value in optimizer.state[parameter].items():
            if isinstance(value, Tensor):
                # bitsandbytes shares its tables between weights, which a file cannot.
                tensors[f"{name}/{key}"] = whole(value.clone() if key.startswith("qmap") else value).contiguous()
            else:
                numbers[f"{name}/{key}"] = value
    group = optimizer.param_groups[0]
    return tensors, numbers | {key: group[key] for key in spec.group_state if key in group}


def write_state(owners: Owners, stored: dict[str, Any]) -> None:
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
