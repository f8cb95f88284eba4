"""The processes that train one run together. In a team of one, none of this does anything."""

import math
import os
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor, distributed

from ...captions.lexicon import Ints
from .launcher import STORE_VARIABLE

_PATIENCE = timedelta(days=1)  # the others wait while one encodes images. Their launcher ends them when one dies


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on its machine
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "Team":
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            size=int(os.environ.get("WORLD_SIZE", 1)),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )

    @property
    def leads(self) -> bool:
        """The leader alone writes to the run folder."""
        return self.rank == 0

    def join(self, device: torch.device) -> None:
        if self.size == 1:
            return
        fast = device.type == "cuda" and distributed.is_nccl_available()  # Windows has gloo alone
        backend = "cpu:gloo,cuda:nccl" if fast else "gloo"
        if path := os.environ.get(STORE_VARIABLE):
            store = distributed.FileStore(path, self.size)
            store.set_timeout(_PATIENCE)
            distributed.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=_PATIENCE
            )
        else:  # under the user's own torchrun
            distributed.init_process_group(backend, timeout=_PATIENCE)

    def barrier(self) -> None:
        """None goes on before the last has come here."""
        self.any(False)  # torch's own barrier would involve the GPUs

    def any(self, fact: bool) -> bool:
        """Whether it is true in any process. All must ask."""
        if self.size == 1:
            return fact
        return bool(self.all_reduce(torch.tensor(1 if fact else 0)))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over all processes, in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def shares(self, images: int, most: int) -> list[Ints]:
        """This process's places in a batch, for each of its passes. All get as many passes, so some may be empty."""
        passes = math.ceil(images / (self.size * most))
        return np.array_split(np.arange(images), passes * self.size)[self.rank :: self.size]
