"""The model with its adapter, as forward passes need it: for steps, samples and validation alike."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..families.model import Conditioning, Model
from ..settings import TrainSettings
from .adapters.adapter import Adapter
from .adapters.frozen import FrozenLora
from .batch import Batch
from .losses import errors_of
from .machine.hardware import Hardware
from .objectives import make_objective


class Predictor:
    def __init__(
        self,
        model: Model,
        adapter: Adapter,
        settings: TrainSettings,
        hardware: Hardware,
        frozen: FrozenLora | None = None,
    ) -> None:
        self.model = model
        self.adapter = adapter
        self.frozen = frozen  # beneath the adapter
        self.settings = settings
        self.hardware = hardware
        self.objective = make_objective(model.schedule, settings, hardware.device)

    def loss(self, batch: Batch) -> Tensor:
        if "dropout_keys" in batch.conditions and torch.is_grad_enabled():
            self.adapter.drop_out(batch.conditions["dropout_keys"])
        perturbation = batch.conditions.get("perturbation")
        noised = self.objective.add_noise(batch.latents, batch.noise, batch.timestep_quantiles, perturbation)
        prediction = self.predict(noised.noisy, noised.time, self.conditioning(batch))
        errors = errors_of(prediction, noised, self.settings)
        return ((errors * batch.weights).flatten(1).mean(1) * noised.weights).sum()

    def conditioning(self, batch: Batch) -> Conditioning:
        text = batch.text or self.encode(batch.tokens)
        return text | batch.conditions

    def encode(self, tokens: Tensor) -> Conditioning:
        with self._autocast() if self.settings.train_text_encoder else nullcontext():
            return self.model.encode_text(tokens.to(self.hardware.device))

    def predict(self, noisy: Tensor, time: Tensor, conditioning: Conditioning) -> Tensor:
        with self._autocast():
            return self.model.predict(noisy.to(self.hardware.dtype), time, conditioning).float()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Nothing within this changes the training."""
        with torch.no_grad(), self.adapter.bound():
            yield
        if hasattr(self.model.denoiser, "reshard"):  # FSDP may keep the outermost weights whole until a backward pass
            self.model.denoiser.reshard()

    def _autocast(self) -> AbstractContextManager[Any]:
        """Only where it is needed: a LoRA's frozen weights are in the compute type, and it would only add casts."""
        if weight_dtype(self.settings, self.hardware) == self.hardware.dtype:
            return nullcontext()
        return self.hardware.autocast()


def weight_dtype(settings: TrainSettings, hardware: Hardware) -> torch.dtype:
    """Of the model's own weights."""
    if not settings.trains_base:
        return hardware.dtype
    return torch.bfloat16 if settings.fused_backward else torch.float32
