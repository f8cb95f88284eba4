"""Loading a model as its placement says. On the meta device no weight is read, and all else is the same."""

from pathlib import Path

import torch

from ...families.model import Model
from ...settings import TrainSettings
from ..adapters.adapter import make_adapter
from ..adapters.frozen import FrozenLora
from ..machine.hardware import Hardware
from ..machine.meta import META
from ..machine.sharding import shard
from ..predictor import Predictor, weight_dtype
from .blocks import Blocks
from .placement import Placement
from .storages import storage_named


def load_predictor(
    model: Model,
    settings: TrainSettings,
    hardware: Hardware,
    placement: Placement,
    seed: int,
    beneath: Path | None = None,
) -> tuple[Predictor, Blocks]:
    """`beneath` is a LoRA that stays frozen."""
    dtype = weight_dtype(settings, hardware)
    if placement.sharded:
        model.load_denoiser(torch.device("cpu"), dtype)
        model.denoiser.requires_grad_()
        shard(model, hardware)
    else:
        model.load_denoiser(hardware.device, dtype, storage_named(placement.storage), placement.swapped)
    _load_text_encoders(model, settings, hardware)
    hardware.release_memory()  # else the adapter would lodge in what loading has let go, and keep it from the card
    frozen = FrozenLora(model, beneath) if beneath else None
    adapter = make_adapter(model, settings, seed)
    blocks = Blocks(model, hardware.device)
    blocks.follow(placement)
    return Predictor(model, adapter, settings, hardware, frozen), blocks


def _load_text_encoders(model: Model, settings: TrainSettings, hardware: Hardware) -> None:
    if settings.train_text_encoder:
        model.load_text_encoders(hardware.device, weight_dtype(settings, hardware))
    elif hardware.device == META:
        model.load_text_encoders(META, hardware.dtype)
    else:
        model.load_text_encoders(torch.device("cpu"), hardware.dtype)
        for encoder in model.text_encoders.values():
            hardware.stream(encoder)
