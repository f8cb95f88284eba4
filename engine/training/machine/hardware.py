"""Which device trains, and in which number type."""

import ctypes
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ...errors import TagloomError
from ...jobs.serving import JobContext
from ...settings import TrainSettings
from .meta import MetaAutocast
from .team import Team

SPILL_MARGIN = 1 << 28  # for what the driver takes beside torch: kernels and graphs, and a desktop that grows
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    team: Team = field(default_factory=Team)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def fuses_optimizer(self) -> bool:
        return self.device.type == "cuda" or torch.__version__ >= {"mps": "2.5"}.get(self.device.type, "2.4")

    def text_window(self, rows: int) -> int:
        """How many of a model's `rows` of tokens to encode at once. On a CPU, company would change their last bits."""
        return 1 if self.device.type == "cpu" else rows

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.device.type != "cuda" or not tensor.is_cpu:
            return tensor
        with torch.cuda.device(self.device):  # another thread would wake the first card
            try:
                return tensor.pin_memory()
            except RuntimeError:  # swapped blocks may have taken all that Windows lets be pinned. It only waits longer
                return tensor

    def stream(self, network: torch.nn.Module) -> None:
        """Leave a frozen network in the host's memory. Each layer comes to the device only while it computes."""
        if self.device.type == "cpu":
            return
        for layer in network.modules():
            if home := dict(layer.named_parameters(recurse=False)):
                layer.register_forward_pre_hook(partial(_bring, home, self.device))
                layer.register_forward_hook(partial(_put_back, home), always_call=True)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.device.type == "meta":
            return MetaAutocast(self.dtype)
        return torch.autocast(self.device.type, self.dtype)

    def loss_scaler(self) -> Any:
        """Keeps fp16 gradients from vanishing. In other types it does nothing."""
        enabled = self.precision == "fp16"
        if hasattr(torch.amp, "GradScaler"):
            return torch.amp.GradScaler(self.device.type, enabled=enabled)
        return torch.cuda.amp.GradScaler(enabled=enabled)

    def free_bytes(self) -> int | None:
        """None where there is no memory of the card's own to run out of."""
        self.release_memory()
        return torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else None

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved() if self.device.type == "cuda" else 0

    def confine(self, confined: bool) -> None:
        """To less than is free now. Windows would spill into RAM and crawl, where an error lets training plan again."""
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            allowed = max(free - SPILL_MARGIN, 0) + self.reserved_bytes()
            fraction = min(allowed / total, 1.0) if confined else 1.0
            torch.cuda.set_per_process_memory_fraction(fraction)

    def is_usable(self) -> bool:
        """After some failures of a kernel, a process can never use its card again."""
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return True

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    @property
    def card(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name()
        return self.device.type.upper()

    def release_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def keep_freed_memory(self) -> None:
        """On a CPU, glibc would hand each step's tensors back to the system, and a quarter of the time go on that."""
        if self.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            for option, value in ((-4, 0), (-1, 2**31 - 1)):  # M_MMAP_MAX and M_TRIM_THRESHOLD
                ctypes.CDLL(None).mallopt(option, value)

    def describe(self) -> str:
        processes = f", in {self.team.size} processes" if self.team.size > 1 else ""
        return f"{self.card} in {self.precision}{processes}"


def _bring(home: dict[str, Any], device: torch.device, layer: torch.nn.Module, *_: Any) -> None:
    layer._parameters.update({name: weight.to(device) for name, weight in home.items()})


def _put_back(home: dict[str, Any], layer: torch.nn.Module, *_: Any) -> None:
    layer._parameters.update(home)


def wait_for_cards(settings: TrainSettings, context: JobContext) -> None:
    """One process of a team claims all of its machine's. The others wait for that one when they join."""
    team = Team.from_environment()
    if _device_kind(settings) != "cpu" and team.local_rank == 0:
        context.claim_gpus(team.local_size)


def _device_kind(settings: TrainSettings) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = settings.device
    if kind == "auto":
        return next(kind for kind in present if present[kind])
    if not present[kind]:
        raise TagloomError(
            f"This torch finds no {kind.upper()} device", "Install a torch for your GPU, or set device auto."
        )
    return kind


def choose_hardware(settings: TrainSettings) -> Hardware:
    kind = _device_kind(settings)
    if settings.precision == "auto":
        precision = _best_precision(kind)
    else:
        precision = settings.precision
    if settings.fused_backward:
        if precision == "fp16":
            raise TagloomError("fused_backward needs a card with bf16 (RTX 30 or later). Turn it off.")
        precision = "bf16"
    if precision == "fp16" and kind != "cuda" and torch.__version__ < {"mps": "2.8", "cpu": "2.4"}[kind]:
        raise TagloomError(f"This torch cannot train in fp16 on {kind.upper()}. Set precision to auto.")
    if (team := Team.from_environment()).size == 1 or kind == "cpu":
        return Hardware(torch.device(kind), precision, team)
    if team.local_rank >= (cards := torch.cuda.device_count()):
        raise TagloomError(f"Each process needs a CUDA card, and this machine has {cards}. Lower processes.")
    torch.cuda.set_device(team.local_rank)
    return Hardware(torch.device(kind, team.local_rank), precision, team)


def _best_precision(kind: str) -> str:
    if kind == "cuda":
        # torch.cuda.is_bf16_supported also says yes where bf16 is only emulated, which is slow.
        if torch.version.hip or torch.cuda.get_device_capability()[0] >= 8:
            return "bf16"
        return "fp16"
    if kind == "mps" and torch.__version__ >= "2.3" and torch.backends.mps.is_macos_or_newer(14, 0):
        return "bf16"
    return "fp32"
