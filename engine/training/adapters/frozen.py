"""A LoRA that lies beneath the trained adapter. It learns nothing, and no save holds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ...errors import TagloomError, blaming
from ...families.model import Model
from ...weights.frozen_layer import Overlay, lay_over, weight_shape
from ...weights.listing import list_weights
from ...weights.lora_file import read_lora_shape
from ...weights.reading import read_weights
from .stored_lora import stored_layers


class FrozenLora:
    """It becomes part of the frozen layers, so any adapter that is made afterwards sees the merged model."""

    def __init__(self, model: Model, path: Path) -> None:
        shape = read_lora_shape(path)
        if shape.dora or shape.train_text_encoder:
            raise TagloomError("a DoRA, or a LoRA of a text encoder", "Use a plain LoRA of the denoiser alone.", path)
        self._strength = torch.ones((), device=model.like.device)
        targets = model.lora_targets(text=False, convolutions=True, every_layer=True)
        with blaming(path):
            tensors = model.renamed_lora(read_weights(list_weights(path)))
            for stored in stored_layers(tensors, targets):
                network, layer_path = targets[stored.name]
                layer = network.get_submodule(layer_path)
                outputs, inputs, *kernel = weight_shape(layer)
                stored.check_fits((outputs, inputs, *kernel))
                down = stored.down.view(-1, inputs, *kernel)
                up = (stored.up * stored.scale).view(outputs, -1, *(1 for _ in kernel))
                lay_over(layer, Overlay(down.to(model.like), up.to(model.like), self._strength))

    @contextmanager
    def scaled(self, strength: float) -> Iterator[None]:
        """With so much of its effect. 0 switches it off."""
        before = self._strength.clone()
        self._strength.fill_(strength)
        try:
            yield
        finally:
            self._strength.copy_(before)
