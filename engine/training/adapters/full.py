"""A full fine-tune: the model's own weights learn."""

from pathlib import Path

import torch
from torch import nn

from ...families.model import Model
from ...settings import TrainSettings
from ...weights.listing import list_weights, widened_bytes
from ..machine.sharding import for_the_leader
from .adapter import SAVED_TYPES, Adapter, Exporter, WeightRole
from .layer_filter import filtered


class FullFineTune(Adapter):
    def __init__(self, model: Model, settings: TrainSettings, seed: int) -> None:
        self._model = model
        self._dtype = SAVED_TYPES.get(settings.save_precision or "")  # None keeps that of the base
        self._networks = nn.ModuleDict({"denoiser": model.denoiser})
        if settings.train_text_encoder:
            self._networks.update(model.text_encoders)
        self._networks.requires_grad_()
        own = dict(model.denoiser.named_parameters())
        for name in own.keys() - set(filtered({name: name for name in own}, settings.layer_filter)):
            own[name].requires_grad_(False)
        self.parameters = {name: weight for name, weight in self._networks.named_parameters() if weight.requires_grad}
        self.roles = {name: WeightRole(of_text_encoder=not name.startswith("denoiser.")) for name in self.parameters}
        self.leaves = list(self.parameters.values())
        gradient_bytes = [4 * parameter.numel() for parameter in self.leaves]
        if settings.fused_backward:
            self.passing_bytes = 6 * max(gradient_bytes)
        else:
            self.passing_bytes = sum(gradient_bytes)

    def clear_gradients(self) -> None:
        for parameter in self.leaves:
            parameter.grad = None

    def export_bytes(self) -> int:
        stored = sum(widened_bytes(list_weights(file)) for file in self._model.checkpoint.files())
        return 2 * stored if self._dtype == torch.float32 else stored

    def exporter(self) -> Exporter:
        trained = {}
        for part, network in self._networks.items():
            trained[part] = {name: for_the_leader(tensor) for name, tensor in network.state_dict().items()}
        return lambda path, metadata: self._model.export(path, trained, metadata, self._dtype)

    def load_save(self, path: Path, strength: float = 1) -> None:
        """One tensor at a time, so that it needs no second model's memory."""
        model = self._model
        for name, network in self._networks.items():
            part = model.denoiser_part if name == "denoiser" else name
            own = dict(network.named_parameters())
            for key, saved in model.read(part, own, model.exported_weights(path, part)):
                own[key].data.copy_(saved.view_as(own[key]))
            for key, base in model.read(part, own) if strength != 1 else ():
                own[key].data.lerp_(base.to(own[key]).view_as(own[key]), 1 - strength)
