"""What the rest of training needs from an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import TagloomError
from ...families.model import Model
from ...settings import TrainSettings

Exporter = Callable[[Path, dict[str, str]], None]  # writes to a path, with metadata
SAVED_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class WeightRole(NamedTuple):
    """What decides a weight's optimizer group."""

    of_text_encoder: bool
    rate_factor: float = 1
    decays: bool = True


class Adapter(ABC):
    """It is built on a loaded model, from the settings and the seed."""

    parameters: dict[str, nn.Parameter]
    roles: dict[str, WeightRole]
    leaves: list[nn.Parameter]  # the same weights, in the tensors that autograd gives gradients to
    passing_bytes: int  # held only during a step, beside activations

    @abstractmethod
    def clear_gradients(self) -> None: ...

    @abstractmethod
    def export_bytes(self) -> int: ...

    @abstractmethod
    def exporter(self) -> Exporter:
        """Takes the weights as they are now. Every process must ask, though only one writes."""

    @abstractmethod
    def load_save(self, path: Path, strength: float = 1) -> None:
        """Take on the weights of a file that it exported, with so much of their effect."""

    def begin(self) -> None:  # noqa: B027
        """Called when training starts from no state."""

    def bound(self) -> AbstractContextManager[Any]:
        """Wraps the forward and the backward pass."""
        return nullcontext()

    def scaled(self, strength: float) -> AbstractContextManager[Any]:
        """Like `bound`, with so much of its effect. Within `bound`, that goes on unharmed afterwards."""
        raise TagloomError("A full fine-tune holds no copy of the base model", "Train a LoRA for this.")

    def disabled(self) -> AbstractContextManager[Any]:
        return self.scaled(0)

    def drop_out(self, keys: Tensor) -> None:  # noqa: B027
        """Within `bound`, before a pass that trains. `keys` hold each image's chance."""

    def constrain(self) -> None:  # noqa: B027
        """After each update."""

    def metadata(self) -> dict[str, Any]:
        """In kohya's terms."""
        return {}


def make_adapter(model: Model, settings: TrainSettings, seed: int) -> Adapter:
    return resolve_name(settings.adapter_spec.constructor)(model, settings, seed)
