"""Saving and restoring all that a run needs to go on: safetensors and JSON, never pickle."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ...errors import TagloomError
from ...files import discard, publishing
from ...runs.run import Run
from ...runs.state import State
from ...runs.state_details import damaged, read_details
from ...weights.reading import stored_tensors
from ...weights.writing import bytes_of
from ..machine.sharding import laid_out_like, whole
from ..optimizers.learner import Learner
from ..optimizers.moments import read_state, write_state

Tensors = Iterator[tuple[str, torch.Tensor]]  # in the order of their keys, which is that of the checksums

# Only one piece is in RAM at a time, and safetensors' copy of it. SDXL's moments are 20 GB.
PIECE_BYTES = 1 << 29
_OWN_FILE = re.compile(r"(weights|average|optimizer)(-\d+)?\.safetensors|state\.json|\.DS_Store")


def save_state(learner: Learner, state: State, details: dict[str, Any]) -> None:
    """Every process must call it."""
    moments, numbers = read_state(learner.updater.owners, learner.optimizer_spec)
    files = {name: _finite(_fetched(weights), state.step) for name, weights in _weights(learner).items()}
    files["optimizer"] = _fetched(moments)
    if not learner.team.leads:
        for _ in chain(*files.values()):  # the leader needs this process's shard of each
            pass
        return
    with publishing(state.folder) as scratch:
        scratch.mkdir()
        pieces = {}
        checksums = {}
        for name, tensors in files.items():
            pieces[name], checksums[name] = _write_pieces(tensors, scratch, name)
        stored = details | {
            "pieces": pieces,
            "checksums": checksums,
            "scaler": learner.updater.scaler.state_dict(),
            "optimizer": numbers,
        }
        (scratch / "state.json").write_text(json.dumps(stored), encoding="utf-8")


def load_state(learner: Learner, state: State) -> dict[str, Any]:
    """Returns its details."""
    stored = read_details(state)
    try:
        for name, weights in _weights(learner).items():
            _load_weights(weights, _read_pieces(state.folder, name, stored))
        write_state(learner.updater.owners, _read_pieces(state.folder, "optimizer", stored))
    except (OSError, ValueError, KeyError, TagloomError):
        raise damaged(state) from None
    write_state(learner.updater.owners, stored["optimizer"].items())
    if stored["scaler"]:
        learner.updater.scaler.load_state_dict(stored["scaler"])
    return stored


def _weights(learner: Learner) -> dict[str, Mapping[str, torch.Tensor]]:
    files = {"weights": learner.parameters, "average": learner.average.weights}
    return {name: weights for name, weights in files.items() if weights}  # type: ignore[misc]


def _fetched(tensors: Mapping[str, torch.Tensor]) -> Tensors:
    for key in sorted(tensors):
        yield key, whole(tensors[key]).contiguous()


def _finite(weights: Tensors, step: int) -> Tensors:
    for key, weight in weights:
        if not weight.isfinite().all():
            raise diverged(step)
        yield key, weight


def _write_pieces(tensors: Tensors, folder: Path, name: str) -> tuple[int, int]:
    """Returns how many there are, and their checksum."""
    piece: dict[str, torch.Tensor] = {}
    number = size = checksum = 0
    for key, tensor in tensors:
        if size >= PIECE_BYTES:
            save_file(piece, _piece_path(folder, name, number))
            piece.clear()
            size = 0
            number += 1
        piece[key] = tensor
        size += tensor.numel() * tensor.element_size()
        checksum = zlib.crc32(bytes_of(tensor), checksum)
    save_file(piece, _piece_path(folder, name, number))
    return number + 1, checksum


def _read_pieces(folder: Path, name: str, stored: dict[str, Any]) -> Tensors:
    """One tensor at a time, and with no file mapped. Damage shows only after the last."""
    paths = (_piece_path(folder, name, number) for number in range(stored["pieces"][name]))
    checksum = 0
    for key, tensor in stored_tensors(*paths):
        checksum = zlib.crc32(bytes_of(tensor), checksum)
        yield key, tensor
    if stored["checksums"] and stored["checksums"][name] != checksum:
        raise ValueError(name)


def _load_weights(weights: Mapping[str, torch.Tensor], saved: Tensors) -> None:
    missing = dict(weights)
    for key, tensor in saved:
        if key in missing:
            weight = missing.pop(key)
            weight.data.copy_(laid_out_like(weight, tensor))
    if missing:
        raise KeyError(*missing)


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
