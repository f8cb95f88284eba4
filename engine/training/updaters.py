"""From a loss to changed weights: all at once after the backward pass, or each weight during it."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..randomness import derive
from ..settings import TrainSettings
from .adapters import Adapter
from .hardware import Hardware
from .optimizers import make_optimizer, rate_share, set_rates


class Updater(Protocol):
    owners: dict[str, tuple[Optimizer, Tensor]]  # for each weight, its optimizer and the tensor that this knows it by
    scaler: Any
    replayable: bool  # `update` reads nothing back and has no numbers of its own that change

    def begin(self, number: int) -> None:
        """Before the `number`-th step, counting from 1."""

    def update(self) -> None:
        """After its last backward pass."""


class WholeUpdater:
    def __init__(self, adapter: Adapter, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        self._adapter, self._settings, self.scaler = adapter, settings, hardware.loss_scaler()
        self.optimizer = make_optimizer(dict(adapter.parameters), adapter.text_names, settings, hardware)
        self.owners: dict[str, tuple[Optimizer, Tensor]] = {
            name: (self.optimizer, parameter) for name, parameter in adapter.parameters.items()
        }
        self.replayable = settings.optimizer == "adamw" and not self.scaler.is_enabled() and hardware.team.size == 1
        self._team = hardware.team

    def begin(self, number: int) -> None:
        set_rates([self.optimizer], rate_share(self._settings, number))

    def update(self) -> None:
        # DDP's arithmetic without its wrapper, whose hooks a replayed graph would not call.
        for leaf in () if self._adapter.sharded else self._adapter.leaves:
            if leaf.grad is not None:
                self._team.add(leaf.grad)
        if self._settings.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self._adapter.leaves, self._settings.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._adapter.clear_gradients()


class FusedUpdater:
    """Each bf16 weight is updated in fp32 as soon as its gradient is there, so no two gradients are ever held."""

    replayable = False

    def __init__(self, adapter: Adapter, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        self._settings, self._seed, self.scaler = settings, seed, hardware.loss_scaler()
        self._chance = torch.Generator(hardware.device)
        self.owners: dict[str, tuple[Optimizer, Tensor]] = {}
        for name, parameter in adapter.parameters.items():
            wide = torch.zeros(0, device=hardware.device)
            self.owners[name] = make_optimizer({name: wide}, adapter.text_names, settings, hardware), wide
            parameter.register_post_accumulate_grad_hook(partial(self._update_one, *self.owners[name]))

    def begin(self, number: int) -> None:
        set_rates((optimizer for optimizer, _ in self.owners.values()), rate_share(self._settings, number))
        self._chance.manual_seed(derive(self._seed, "rounding", number).item())

    def update(self) -> None:
        pass

    def _update_one(self, optimizer: Optimizer, wide: Tensor, parameter: Tensor) -> None:
        assert parameter.grad is not None
        wide.data = parameter.data.float()
        wide.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        parameter.data.copy_(round_by_chance(wide.data, self._chance))
        wide.grad, wide.data = None, wide.new_zeros(0)


def round_by_chance(values: Tensor, chance: torch.Generator) -> Tensor:
    """To bf16, up or down in proportion to nearness, so that small updates add up (Zamirai et al., 2020)."""
    bits = torch.randint(1 << 16, values.shape, generator=chance, dtype=torch.int32, device=values.device)
    rounded = bits.add_(values.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).bfloat16()  # a carry would turn CUDA's NaN into zero
