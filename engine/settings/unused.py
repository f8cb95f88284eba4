"""Settings that do nothing beside certain others. Setting one then is refused: none is accepted and ignored."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from ..errors import TagloomError
from . import SETTINGS
from .adapters import ADAPTERS
from .presets import DEFAULT_RANK
from .training import TrainSettings


class _Need(NamedTuple):
    names: tuple[str, ...]
    is_met: Callable[[TrainSettings], object]
    words: str


_NEEDS = (
    _Need(("cuda_graphs",), lambda s: not s.trains_base, "mode lora"),
    _Need(("text_encoder_lr",), lambda s: s.train_text_encoder, "train_text_encoder"),
    _Need(("total_steps",), lambda s: s.schedule != "constant", "the schedule linear or cosine"),
    _Need(("max_grad_norm",), lambda s: not s.fused_backward, "fused_backward off"),
    _Need(("huber_delta",), lambda s: s.loss == "huber", "the loss huber"),
    _Need(("sample_negative", "sample_steps", "sample_cfg"), lambda s: s.samples, "samples"),
    _Need(("sample_negative",), lambda s: s.sample_cfg > 1, "a sample_cfg above 1"),
    _Need(("cuda_graphs",), lambda s: s.device in ("auto", "cuda"), "the device cuda"),
    _Need(("shard",), lambda s: s.processes > 1, "processes above 1"),
)
# The first Train Settings node had no empty value for these, so saved workflows hold them whatever the mode.
_AS_GOOD_AS_UNSET = {"rank": DEFAULT_RANK, "alpha": DEFAULT_RANK}


def refuse_unused(asked: TrainSettings, completed: TrainSettings, earlier: TrainSettings | None = None) -> None:
    """`earlier` are those of a run that this one continues, which hands all of its own on."""
    for need in _needs():
        if need.is_met(completed) or (need.words == "samples" and asked.samples is False):  # off is meant, then
            continue
        for name in need.names:
            value = getattr(asked, name)
            unset = (SETTINGS[name].default, _AS_GOOD_AS_UNSET.get(name), earlier and getattr(earlier, name))
            if value and value not in unset:
                raise unused(name, need.words)


def _needs() -> Iterator[_Need]:
    for name in dict.fromkeys(name for spec in ADAPTERS.values() for name in spec.takes):
        modes = [mode for mode, spec in ADAPTERS.items() if name in spec.takes]
        yield _Need((name,), partial(_has_mode, modes), f"mode {' or '.join(modes)}")
    yield from _NEEDS


def _has_mode(modes: list[str], settings: TrainSettings) -> bool:
    return settings.mode in modes


def unused(name: str, need: str) -> TagloomError:
    return TagloomError(f"{name} does nothing without {need}", f"Set that too, or leave {name} at its default.")


def used_settings(completed: TrainSettings) -> dict[str, Any]:
    """Without what completing filled in to no effect."""
    idle = {name for need in _needs() if not need.is_met(completed) for name in need.names}
    return {name: value for name, value in asdict(completed).items() if name not in idle}
