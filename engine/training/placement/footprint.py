"""The bytes that training holds on the card, counted on meta tensors."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...families.checkpoint import Checkpoint
from ...families.table import open_model
from ...settings import TrainSettings
from ...settings.tokenizers import CHUNK_TOKENS
from ..adapters.adapter import Adapter
from ..batch import Batch
from ..machine.hardware import Hardware
from ..machine.meta import META, fused_attention
from ..predictor import Predictor
from .activations import Activations, count_activations
from .loading import load_predictor
from .placement import Placement


class Workload(NamedTuple):
    """The largest image, in pixels, and the shape of a caption's tokens."""

    height: int
    width: int
    tokens: tuple[int, ...] = (1, CHUNK_TOKENS)


class Footprint(NamedTuple):
    weights: int  # the model's own
    eight_bit_saving: int  # of those, when they are held in 8 bits
    training: int  # the adapter, with its gradients, moments and average
    activations: Activations

    def peak(self, placement: Placement) -> int:
        weights = self.weights - self.eight_bit_saving if placement.eight_bit else self.weights
        return weights + self.training + self.activations.peak(placement.images_at_once, placement.checkpointed)


def meta_predictor(checkpoint: Checkpoint, settings: TrainSettings, precision: str) -> Predictor:
    model = open_model(checkpoint, settings)
    return load_predictor(model, settings, Hardware(META, precision), Placement(images_at_once=1), seed=0)


def meta_batch(predictor: Predictor, workload: Workload, images: int = 1) -> Batch:
    model = predictor.model
    sides = (workload.height // model.latent_step, workload.width // model.latent_step)
    with META, torch.no_grad(), fused_attention():
        latents = torch.empty(images, model.latent_channels, *sides)
        tokens = torch.empty(images, *workload.tokens, dtype=torch.int64)
        text = {} if predictor.settings.train_text_encoder else model.stand_in_text(tokens)
        return Batch(latents, latents, latents[:, :1], torch.empty(images), torch.empty(images, 6), tokens, text)


def count_footprint(checkpoint: Checkpoint, settings: TrainSettings, workload: Workload, precision: str) -> Footprint:
    predictor = meta_predictor(checkpoint, settings, precision)
    model = predictor.model
    networks = nn.ModuleList([model.denoiser])
    if settings.train_text_encoder:
        networks.extend(model.text_encoders.values())
    weights = _bytes([*networks.parameters(), *networks.buffers()])
    narrowed = (
        [] if settings.trains_base else [model.denoiser.get_submodule(path).weight for path in model.eight_bit_layers()]
    )
    saving = _bytes(narrowed) - sum(weight.numel() for weight in narrowed)
    with fused_attention():
        activations = count_activations(predictor, meta_batch(predictor, workload))
    return Footprint(weights, saving, _training_bytes(predictor.adapter, settings), activations)


def _training_bytes(adapter: Adapter, settings: TrainSettings) -> int:
    total = adapter.passing_bytes + settings.optimizer_spec.state_bytes * sum(leaf.numel() for leaf in adapter.leaves)
    if not settings.trains_base:  # its own weights, and their gradients
        total += 2 * _bytes(adapter.leaves)
    if settings.ema_decay:
        total += _bytes(adapter.leaves)
    return total


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
