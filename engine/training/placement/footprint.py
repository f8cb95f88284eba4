"""The bytes that training holds, counted on meta tensors without the compiler, which keeps no more."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...families.checkpoint import Checkpoint
from ...families.model import Model
from ...families.table import open_model
from ...settings import TrainSettings
from ...settings.tokenizers import CHUNK_TOKENS
from ...weights.storage import Storage
from ..adapters.adapter import Adapter
from ..batch import Batch
from ..conditions import DrawnImage
from ..machine.hardware import Hardware
from ..machine.meta import META, fused_kernels
from ..predictor import Predictor
from .activations import Activations, count_activations
from .loading import load_predictor
from .placement import Placement
from .storages import STORAGES
from .swapping import matrices_of

_HOLES = 0.03  # between activations, which a CUDA graph cannot give back


class Workload(NamedTuple):
    """The largest image, in pixels, and the shape of a caption's tokens."""

    height: int
    width: int
    tokens: tuple[int, ...] = (1, CHUNK_TOKENS)


class StorageBytes(NamedTuple):
    savings: np.ndarray  # of each block's matrices
    passing: int  # what one product holds for a moment, for each image


class Footprint(NamedTuple):
    weights: int  # the model's own
    matrices: np.ndarray  # of those, each block's that can be swapped
    training: int  # the adapter, with its gradients, moments and average
    activations: Activations
    text_encoders: int  # frozen, and so in RAM
    storages: dict[str, StorageBytes]

    def peak(self, placement: Placement) -> int:
        """On the card."""
        return self.weights_on_card(placement) + self.training + self.pass_bytes(placement)

    def weights_on_card(self, placement: Placement) -> int:
        matrices = self._matrices(placement)
        weights = self.weights - (self.matrices - matrices).sum()
        if placement.swapped:
            swapped = matrices[list(placement.swapped)]
            weights += 2 * swapped.max() - swapped.sum()
        return int(weights)

    def pass_bytes(self, placement: Placement) -> int:
        """What a pass takes and gives back."""
        checkpointed = sorted({*placement.checkpointed, *placement.swapped})
        needed = self.activations.peak(placement.images_at_once, checkpointed)
        if not placement.swapped:
            needed += int(_HOLES * needed)
        if placement.storage:
            needed += placement.images_at_once * self.storages[placement.storage].passing
        return needed

    def in_ram(self, placement: Placement) -> int:
        return int(self.text_encoders + self._matrices(placement)[list(placement.swapped)].sum())

    def _matrices(self, placement: Placement) -> np.ndarray:
        if placement.storage:
            return self.matrices - self.storages[placement.storage].savings
        return self.matrices


def meta_predictor(
    checkpoint: Checkpoint, settings: TrainSettings, precision: str, placement: Placement | None = None
) -> Predictor:
    model = open_model(checkpoint, settings)
    return load_predictor(model, settings, Hardware(META, precision), placement or Placement(1), seed=0)[0]


def meta_batch(predictor: Predictor, workload: Workload, images: int = 1) -> Batch:
    model = predictor.model
    with META, torch.no_grad(), fused_kernels():
        tokens = torch.empty(images, *workload.tokens, dtype=torch.int64)
        if predictor.settings.train_text_encoder:
            text = {}
        else:
            text = model.stand_in_text(tokens)
    blank = DrawnImage.blank(model, workload.height, workload.width)
    return Batch.of([blank] * images, tokens, text, predictor.settings).to(META)


def count_footprint(checkpoint: Checkpoint, settings: TrainSettings, workload: Workload, precision: str) -> Footprint:
    predictor = meta_predictor(checkpoint, settings, precision)
    model = predictor.model
    networks = nn.ModuleList([model.denoiser])
    if settings.train_text_encoder:
        networks.extend(model.text_encoders.values())
    weights = _bytes([*networks.parameters(), *networks.buffers()])
    text_encoders = _bytes(weight for encoder in model.text_encoders.values() for weight in encoder.parameters())
    with fused_kernels():
        activations = count_activations(predictor, meta_batch(predictor, workload))
    return Footprint(
        weights=weights,
        matrices=np.array([_bytes(matrices_of(block).values()) for block in model.blocks()]),
        training=_training_bytes(predictor.adapter, settings),
        activations=activations,
        text_encoders=0 if settings.train_text_encoder else text_encoders,
        storages={name: _storage_bytes(one, model, activations, settings) for name, one in STORAGES.items()},
    )


def _storage_bytes(storage: Storage, model: Model, activations: Activations, settings: TrainSettings) -> StorageBytes:
    quantisable = {model.denoiser.get_submodule(path) for path in model.quantisable_layers()}
    savings = []
    passing = [0]
    for block, rows in zip(model.blocks(), activations.rows.tolist(), strict=True):
        weights = [weight for (layer, _), weight in matrices_of(block).items() if layer in quantisable]
        count = sum(weight.numel() for weight in weights)
        savings.append(_bytes(weights) - count * storage.bits // 8)
        passing += [storage.passing_bytes(weight, rows, settings) for weight in weights]
    return StorageBytes(np.array(savings), max(passing))


def _training_bytes(adapter: Adapter, settings: TrainSettings) -> int:
    total = adapter.passing_bytes + settings.optimizer_spec.state_bytes * sum(leaf.numel() for leaf in adapter.leaves)
    if not settings.trains_base:  # its own weights, and their gradients
        total += 2 * _bytes(adapter.leaves)
    if settings.ema_decay:
        total += _bytes(adapter.leaves)
    return total


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
