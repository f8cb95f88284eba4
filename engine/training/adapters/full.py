"""A full fine-tune: the model's own weights learn."""

from torch import nn

from ...families.model import Model
from ...settings import TrainSettings
from ...weights.listing import list_weights, widened_bytes
from ..machine.sharding import whole
from .adapter import Adapter, Exporter, WeightRole


class FullFineTune(Adapter):
    def __init__(self, model: Model, settings: TrainSettings, seed: int) -> None:
        self._model = model
        self._networks = nn.ModuleDict({"denoiser": model.denoiser})
        if settings.train_text_encoder:
            self._networks.update(model.text_encoders)
        self._networks.requires_grad_()
        self.parameters = dict(self._networks.named_parameters())
        self.roles = {name: WeightRole(of_text_encoder=not name.startswith("denoiser.")) for name in self.parameters}
        self.leaves = list(self.parameters.values())
        gradient_bytes = [4 * parameter.numel() for parameter in self.leaves]
        self.passing_bytes = 6 * max(gradient_bytes) if settings.fused_backward else sum(gradient_bytes)

    def clear_gradients(self) -> None:
        for parameter in self.leaves:
            parameter.grad = None

    def export_bytes(self) -> int:
        return sum(widened_bytes(list_weights(file)) for file in self._model.checkpoint.files())

    def exporter(self) -> Exporter:
        trained = {}
        for part, network in self._networks.items():
            trained[part] = {name: whole(tensor) for name, tensor in network.state_dict().items()}
        return lambda path, metadata: self._model.export(path, trained, metadata)
