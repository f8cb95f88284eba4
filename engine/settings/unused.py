"""Settings that do nothing beside certain others. Setting one then is refused: none is accepted and ignored."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from ..errors import TagloomError
from . import SETTINGS
from .presets import PLAIN
from .training import TrainSettings


class _Need(NamedTuple):
    names: tuple[str, ...]
    is_met: Callable[[TrainSettings], object]
    words: str


_NEEDS = (
    _Need(("rank", "alpha", "conv_rank", "dora", "lora_plus", "cuda_graphs"), lambda s: s.mode == "lora", "mode lora"),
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
_AS_GOOD_AS_UNSET = {"rank": PLAIN["rank"], "alpha": PLAIN["rank"]}


def refuse_unused(asked: TrainSettings, completed: TrainSettings, earlier: TrainSettings | None = None) -> None:
    """`earlier` are those of a run that this one continues, which hands all of its own on."""
    for need in _NEEDS:
        if need.is_met(completed) or (need.words == "samples" and asked.samples is False):  # off is meant, then
            continue
        for name in need.names:
            value = getattr(asked, name)
            unset = (SETTINGS[name].default, _AS_GOOD_AS_UNSET.get(name), earlier and getattr(earlier, name))
            if value and value not in unset:
                raise unused(name, need.words)


def unused(name: str, need: str) -> TagloomError:
    return TagloomError(f"{name} does nothing without {need}", f"Set that too, or leave {name} at its default.")


def used_settings(completed: TrainSettings) -> dict[str, Any]:
    """Without what completing filled in to no effect."""
    idle = {name for need in _NEEDS if not need.is_met(completed) for name in need.names}
    return {name: value for name, value in asdict(completed).items() if name not in idle}
