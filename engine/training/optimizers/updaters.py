"""From a loss to changed weights: all at once after the backward pass, or each weight during it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...randomness import derive
from ...settings import TrainSettings
from ..adapters.adapter import Adapter
from ..machine.hardware import Hardware
from .building import make_optimizer
from .moments import Owners
from .schedules import rate_share, set_rates


class Updater(Protocol):
    owners: Owners
    scaler: Any
    replayable: bool  # `update` reads nothing back and has no numbers of its own that change

    def begin(self, number: int) -> None:
        """Before the `number`-th step, counting from 1."""

    def update(self) -> None:
        """After its last backward pass."""


def make_updater(adapter: Adapter, settings: TrainSettings, hardware: Hardware, seed: int, sharded: bool) -> Updater:
    if settings.fused_backward:
        return FusedUpdater(adapter, settings, hardware, seed)
    return WholeUpdater(adapter, settings, hardware, sharded)


class WholeUpdater:
    def __init__(self, adapter: Adapter, settings: TrainSettings, hardware: Hardware, sharded: bool) -> None:
        self._adapter = adapter
        self._settings = settings
        self._team = hardware.team
        self._sharded = sharded
        self.scaler = hardware.loss_scaler()
        self.optimizer = make_optimizer(adapter.parameters, adapter.roles, settings, hardware)
        self.owners: Owners = {name: (self.optimizer, parameter) for name, parameter in adapter.parameters.items()}
        is_alone = hardware.team.size == 1
        is_steady = not (self.scaler.is_enabled() or settings.text_encoder_steps)
        self.replayable = settings.optimizer_spec.native and is_steady and is_alone
        self._resting: list[Tensor] = []

    def begin(self, number: int) -> None:
        self._resting = [self._adapter.parameters[name] for name in _resting(self._adapter, self._settings, number)]
        set_rates([self.optimizer], rate_share(self._settings, number))

    def update(self) -> None:
        # DDP's arithmetic without its wrapper, whose hooks a replayed graph would not call.
        for leaf in self._adapter.leaves:
            if leaf.grad is not None and not self._sharded:
                self._team.all_reduce(leaf.grad)
        with _without_gradients(self._resting):
            self._step()
        self._adapter.constrain()
        self._adapter.clear_gradients()

    def _step(self) -> None:
        if self._settings.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self._adapter.leaves, self._settings.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()


def _resting(adapter: Adapter, settings: TrainSettings, number: int) -> list[str]:
    """The weights that this step leaves alone."""
    if not settings.text_encoder_steps or number <= settings.text_encoder_steps:
        return []
    return [name for name, role in adapter.roles.items() if role.of_text_encoder]


@contextmanager
def _without_gradients(weights: list[Tensor]) -> Iterator[None]:
    gradients = [weight.grad for weight in weights]
    for weight in weights:
        if weight.grad is not None:
            weight.grad.zero_()  # it may be a view of what is clipped
        weight.grad = None
    yield
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient


class FusedUpdater:
    """Each bf16 weight is updated in fp32 as soon as its gradient is there, so no two gradients are ever held."""

    replayable = False

    def __init__(self, adapter: Adapter, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        self._adapter = adapter
        self._settings = settings
        self._seed = seed
        self.scaler = hardware.loss_scaler()
        self._generator = torch.Generator(hardware.device)
        self.owners: Owners = {}
        for name, parameter in adapter.parameters.items():
            wide = torch.zeros(0, device=hardware.device)
            self.owners[name] = make_optimizer({name: wide}, adapter.roles, settings, hardware), wide
            parameter.register_post_accumulate_grad_hook(partial(self._update_one, *self.owners[name]))

    def begin(self, number: int) -> None:
        set_rates((optimizer for optimizer, _ in self.owners.values()), rate_share(self._settings, number))
        for name in _resting(self._adapter, self._settings, number):
            self._adapter.parameters[name].requires_grad_(False)
        self._generator.manual_seed(derive(self._seed, "rounding", number).item())

    def update(self) -> None:
        pass

    def _update_one(self, optimizer: Optimizer, wide: Tensor, parameter: Tensor) -> None:
        assert parameter.grad is not None
        wide.data = parameter.data.float()
        wide.grad = parameter.grad.float()
        parameter.grad = None
        optimizer.step()
        parameter.data.copy_(stochastic_round(wide.data, self._generator))
        wide.grad = None
        wide.data = wide.new_zeros(0)


def stochastic_round(values: Tensor, generator: torch.Generator) -> Tensor:
    """To bf16, up or down in proportion to nearness, so that small updates add up (Zamirai et al., 2020)."""
    bits = torch.randint(1 << 16, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    rounded = bits.add_(values.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).bfloat16()  # a carry would turn CUDA's NaN into zero
