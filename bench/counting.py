"""Real-size models on meta tensors, which have shapes and no data: passes can be counted without a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional

from tagloom.engine.models.checkpoint import Checkpoint
from tagloom.engine.models.family import open_model
from tagloom.engine.models.sd.blank import blank_configs
from tagloom.engine.models.sd.model import StableDiffusion
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.presets import complete
from tagloom.engine.training.batch import Batch
from tagloom.engine.training.hardware import Hardware
from tagloom.engine.training.step import Trainer

_FLASH = "_scaled_dot_product_flash_attention"


class _Meta(Hardware):
    fuses_optimizer = False

    def loss_scaler(self) -> Any:
        return Hardware(torch.device("cpu"), self.precision).loss_scaler()


def meta_trainer(family: str, resolution: int, tiny: bool, **values: Any) -> tuple[Trainer, Batch]:
    """The product's trainer in bf16, and a batch of one image whose text is encoded."""

    def fill(_: object, network: nn.Module, part: str, device: torch.device, dtype: torch.dtype) -> None:
        nn.Module.to(network, dtype).requires_grad_(False)

    settings = complete(TrainSettings(**values), family, resolution)
    model = open_model(Checkpoint("", "", family, resolution, 0, blank_configs(family, tiny)), settings)
    generator = torch.Generator
    with patch.object(StableDiffusion, "_fill", fill), patch.object(torch, "Generator", lambda _: generator()):
        trainer = Trainer(model, settings, _Meta(torch.device("meta"), "bf16"), 0)
    with torch.device("meta"), one_attention_kernel():
        latents, tokens = torch.zeros(1, 4, 8, 8), torch.zeros(1, 1, 75, dtype=torch.int64)
        return trainer, Batch(
            latents, latents, latents, torch.zeros(1), torch.zeros(1, 6), tokens, model.encode_text(tokens)
        )


@contextmanager
def one_attention_kernel() -> Iterator[None]:
    """As on a GPU. On meta tensors torch would spell attention out."""

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **_: Any) -> torch.Tensor:
        return getattr(torch.ops.aten, _FLASH)(q, k, v)[0]

    with patch.object(functional, "scaled_dot_product_attention", attend):
        yield


@contextmanager
def our_pass(family: str, resolution: int, images: int, tiny: bool) -> Iterator[Callable[[], object]]:
    """Forward and backward, without the update."""
    trainer, like = meta_trainer(family, resolution, tiny)
    trainer.updater.replayable = False
    batch = like.stand_in((images, resolution // 8, resolution // 8)).to(trainer.hardware.device)
    with one_attention_kernel():
        yield lambda: trainer.run_pass(batch)
