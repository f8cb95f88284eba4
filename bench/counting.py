"""Real-size models on meta tensors, which have shapes and no data: passes can be counted without a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional

from tagloom.engine.demo.dataset import FLOW_FAMILIES
from tagloom.engine.models import filling
from tagloom.engine.models.checkpoint import Checkpoint
from tagloom.engine.models.family import open_model
from tagloom.engine.models.flow import blank as flow_blank
from tagloom.engine.models.flow import model as flow
from tagloom.engine.models.sd import blank as sd_blank
from tagloom.engine.models.sd import model as sd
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

    def read(_: object, part: str, expected: dict[str, torch.Tensor]) -> Any:
        return expected.items()

    def fill(network: nn.Module, named: Any, _: torch.device, *more: Any) -> None:
        filling.fill(network, named, torch.device("meta"), *more)

    settings = complete(TrainSettings(**values), family, resolution)
    configs = (flow_blank if family in FLOW_FAMILIES else sd_blank).blank_configs(family, tiny)
    model = open_model(Checkpoint("", "", family, resolution, 0, configs), settings)
    generator = torch.Generator
    with (
        patch.multiple(sd, fill=fill, read_part=read),
        patch.object(flow, "fill", fill),
        patch.object(flow.FlowModel, "read", read),
        patch.object(torch, "Generator", lambda _: generator()),
    ):
        trainer = Trainer(model, settings, _Meta(torch.device("meta"), "bf16"), 0)
    with torch.device("meta"), one_attention_kernel():
        latents, tokens = torch.zeros(1, model.latent_channels, 8, 8), torch.zeros(1, 1, 75, dtype=torch.int64)
        text = _flow_text(configs["transformer"]) if family in FLOW_FAMILIES else model.encode_text(tokens)
        return trainer, Batch(latents, latents, latents, torch.zeros(1), torch.zeros(1, 6), tokens, text)


def _flow_text(config: dict[str, Any]) -> dict[str, torch.Tensor]:
    states = torch.zeros(1, 512, config.get("joint_attention_dim") or config["text_embed_dim"], dtype=torch.bfloat16)
    return {
        "states": states,
        "pooled": torch.zeros(1, config.get("pooled_projection_dim", 0)),
        "guidance": torch.ones(1),
    }


@contextmanager
def one_attention_kernel() -> Iterator[None]:
    """As on a GPU. On meta tensors torch would spell attention out."""

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **_: Any) -> torch.Tensor:
        return getattr(torch.ops.aten, _FLASH)(query, key, value)[0]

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
