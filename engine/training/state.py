"""Saving and restoring all that a run needs to go on: safetensors and JSON, never pickle."""

import json
import shutil
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ..errors import TagloomError
from ..files import publishing
from ..runs.run import Run, State
from .step import Trainer


def save_state(trainer: Trainer, state: State, details: dict[str, Any]) -> None:
    parameters = trainer.adapter.parameters
    if not torch.stack([parameter.isfinite().all() for parameter in parameters.values()]).all():
        raise diverged(state.step)
    with publishing(state.folder) as scratch:
        scratch.mkdir()
        save_file({name: weight.detach().cpu() for name, weight in parameters.items()}, scratch / "weights.safetensors")
        moments = {
            f"{name}/{key}": value.cpu()
            for name, weight in parameters.items()
            for key, value in trainer.optimizer.state[weight].items()
        }
        save_file(moments, scratch / "optimizer.safetensors")
        stored = details | {"scaler": trainer.scaler.state_dict()}
        (scratch / "state.json").write_text(json.dumps(stored), encoding="utf-8")


def load_state(trainer: Trainer, state: State) -> dict[str, Any]:
    """Returns the details that were saved with it."""
    if not state.folder.is_dir():
        raise TagloomError(f"{state.folder}: this state is gone. Put it back, or train from the start.")
    parameters = trainer.adapter.parameters
    weights = load_file(state.folder / "weights.safetensors")
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
    numbers = {name: number for number, name in enumerate(parameters)}
    moments: dict[int, dict[str, torch.Tensor]] = {}
    for entry, value in load_file(state.folder / "optimizer.safetensors").items():
        name, key = entry.split("/")
        # A copy: the file is mapped into memory, and Windows would refuse to prune it.
        moments.setdefault(numbers[name], {})[key] = value.clone()
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": moments})
    stored = json.loads((state.folder / "state.json").read_bytes())
    if stored["scaler"]:
        trainer.scaler.load_state_dict(stored["scaler"])
    return stored


def prune_states(run: Run, keep: int) -> None:
    """A chain continues from a finished run's last state, which is always kept."""
    for state in run.states()[:-keep]:
        shutil.rmtree(state.folder, ignore_errors=True)


def diverged(step: int) -> TagloomError:
    return TagloomError(
        f"Training broke down by step {step}: the numbers are no longer finite. Nothing broken was saved. "
        "Lower learning_rate, or set precision to bf16 or fp32."
    )
