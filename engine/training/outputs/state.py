"""Saving and restoring all that a run needs to go on: safetensors and JSON, never pickle."""

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ...errors import TagloomError
from ...files import discard, publishing
from ...runs.run import Run
from ...runs.state import State
from ..machine.sharding import laid_out_like, whole
from ..optimizers.learner import Learner
from ..optimizers.moments import read_state, write_state

# safetensors holds a copy of a whole file in RAM while it writes, and SDXL's moments are 20 GB.
PIECE_BYTES = 1 << 29
_OWN_FILE = re.compile(r"(weights|average|optimizer)(-\d+)?\.safetensors|state\.json|\.DS_Store")


def save_state(learner: Learner, state: State, details: dict[str, Any]) -> None:
    """Every process must call it."""
    files = {
        name: {key: whole(weight) for key, weight in weights.items()} for name, weights in _weights(learner).items()
    }
    if not all(weight.isfinite().all() for weights in files.values() for weight in weights.values()):
        raise diverged(state.step)
    files["optimizer"], numbers = read_state(learner.updater.owners, learner.optimizer_spec)
    if not learner.team.leads:
        return
    with publishing(state.folder) as scratch:
        scratch.mkdir()
        pieces = {name: _write_pieces(tensors, scratch, name) for name, tensors in files.items()}
        checksums = {name: _checksum(tensors) for name, tensors in files.items()}
        stored = details | {
            "pieces": pieces,
            "checksums": checksums,
            "scaler": learner.updater.scaler.state_dict(),
            "optimizer": numbers,
        }
        (scratch / "state.json").write_text(json.dumps(stored), encoding="utf-8")


def read_details(state: State) -> dict[str, Any]:
    """Those that were saved with it."""
    if not state.folder.is_dir():
        raise TagloomError(f"{state.folder}: this state is gone. Put it back, or train from the start.")
    try:
        return dict(json.loads((state.folder / "state.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        raise _damaged(state) from None


def _damaged(state: State) -> TagloomError:
    return TagloomError("damaged", "Remove this folder to go on from the state before it.", state.folder)


def load_state(learner: Learner, state: State) -> dict[str, Any]:
    """Returns its details."""
    stored = read_details(state)
    try:
        for name, weights in _weights(learner).items():
            saved = _read_pieces(state.folder, name, stored)
            for key, weight in weights.items():
                weight.data.copy_(laid_out_like(weight, saved[key]))
        moments = _read_pieces(state.folder, "optimizer", stored)
    except (OSError, ValueError, KeyError, SafetensorError):
        raise _damaged(state) from None
    write_state(learner.updater.owners, moments | stored.get("optimizer", {}))
    if stored["scaler"]:
        learner.updater.scaler.load_state_dict(stored["scaler"])
    return stored


def _weights(learner: Learner) -> dict[str, Mapping[str, torch.Tensor]]:
    files = {"weights": learner.parameters, "average": learner.average.weights}
    return {name: weights for name, weights in files.items() if weights}  # type: ignore[misc]


def _write_pieces(tensors: dict[str, torch.Tensor], folder: Path, name: str) -> int:
    pieces: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if size >= PIECE_BYTES:
            pieces.append({})
            size = 0
        pieces[-1][key] = tensor
        size += tensor.numel() * tensor.element_size()
    for number, piece in enumerate(pieces):
        save_file(piece, _piece_path(folder, name, number))
    return len(pieces)


def _read_pieces(folder: Path, name: str, stored: dict[str, Any]) -> dict[str, torch.Tensor]:
    paths = (_piece_path(folder, name, number) for number in range(stored.get("pieces", {}).get(name, 1)))
    tensors = {key: tensor for path in paths for key, tensor in load_file(path).items()}
    if "checksums" in stored and stored["checksums"][name] != _checksum(tensors):
        raise ValueError(name)
    return tensors


def _checksum(tensors: dict[str, torch.Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _piece_path(folder: Path, name: str, number: int) -> Path:
    return folder / (f"{name}-{number + 1}.safetensors" if number else f"{name}.safetensors")


def state_bytes(learner: Learner) -> int:
    beside = learner.optimizer_spec.state_bytes
    if learner.average.weights:
        beside += 4
    return sum(weight.numel() * (weight.element_size() + beside) for weight in learner.parameters.values())


def prune_states(run: Run, keep: int) -> None:
    """A state that someone has put other files into stays."""
    for state in run.states()[:-keep]:
        is_ours = state == run.state_at(state.step) and all(_OWN_FILE.fullmatch(p.name) for p in state.folder.iterdir())
        if is_ours and not state.chain_mark.exists():
            discard(state.folder)


def diverged(step: int) -> TagloomError:
    return TagloomError(
        f"Training broke down by step {step}: the numbers are no longer finite. Nothing broken was saved. "
        "Lower learning_rate, or set precision to bf16 or fp32."
    )
