"""One training step. It takes plain tensors, returns one, and never waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional

from ..models.family import Model
from ..settings import TrainSettings
from .adapters import ADAPTERS
from .batches import Batch
from .hardware import Hardware
from .objectives import make_objective


class Trainer:
    def __init__(self, model: Model, settings: TrainSettings, hardware: Hardware, seed: int) -> None:
        self.model, self.settings, self.hardware = model, settings, hardware
        self.objective = make_objective(model.schedule, hardware.device)
        self.adapter = ADAPTERS[settings.mode](model, settings, hardware, seed)
        self.parameters = list(self.adapter.parameters.values())
        self.optimizer = torch.optim.AdamW(
            self.parameters, weight_decay=settings.weight_decay, fused=hardware.fuses_optimizer or None
        )
        self.scaler = hardware.loss_scaler()

    def loss(self, batch: Batch) -> Tensor:
        noisy, time, target = self.objective.pose(batch.latents, batch.noise, batch.levels)
        with self.adapter.computing():
            conditioning = self.model.encode_text(batch.tokens)
            prediction = self.model.predict(noisy.to(self.hardware.dtype), time, conditioning, batch.geometry)
        losses = functional.mse_loss(prediction.float(), target, reduction="none").flatten(1).mean(1)
        return (losses * batch.loss_scales).mean()

    def step(self, batch: Batch, number: int) -> Tensor:
        """Train the `number`-th step, counting from 1. The loss stays on the device."""
        settings = self.settings
        for group in self.optimizer.param_groups:
            group["lr"] = (settings.learning_rate or 0) * min(1, number / max(settings.warmup_steps, 1))
        loss = self.loss(batch)
        self.scaler.scale(loss).backward()
        if settings.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters, settings.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()
