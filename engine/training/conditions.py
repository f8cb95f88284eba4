"""What a pass is told of each image beside its latents and its caption. All of it reaches `Model.predict`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dataset.dataset import Example
from ..dataset.images.buckets import Framing
from ..families.model import Model
from ..randomness import derive, generator
from ..settings import TrainSettings


class DrawnImage(NamedTuple):
    """An image as one step trains it."""

    latents: np.ndarray  # [channels, height, width]
    noise: np.ndarray  # likewise
    weights: np.ndarray  # [1, height, width]
    timestep_quantile: float
    key: int  # that all its randomness follows from
    size: tuple[int, int]  # the file's height and width
    framing: Framing
    example: Example | None = None  # None for a blank one

    @classmethod
    def blank(cls, model: Model, height: int, width: int) -> "DrawnImage":
        """Of so many pixels, for samples and for trying what a pass needs."""
        shape = (model.latent_channels, height // model.latent_step, width // model.latent_step)
        latents = np.zeros(shape, np.float32)
        return cls(latents, latents, np.ones_like(latents[:1]), 0.5, 0, (height, width), Framing(width, height, 0, 0))


class Condition(NamedTuple):
    of_image: Callable[[DrawnImage, TrainSettings], np.ndarray]
    is_used: Callable[[TrainSettings], object] = lambda _: True
    is_spatial: bool = False  # it is [channels, height, width], at the size of the latents


def _geometry(image: DrawnImage, _: TrainSettings) -> np.ndarray:
    """SDXL's: the image's size, the crop's top and left, and the bucket's size."""
    framing = image.framing
    return np.array([*image.size, framing.top, framing.left, framing.height, framing.width], np.float32)


def _perturbation(image: DrawnImage, settings: TrainSettings) -> np.ndarray:
    """Noise that the target lacks (Ning et al., 2023)."""
    noise = generator(image.key, "perturbation").standard_normal(image.latents.shape, np.float32)
    return settings.input_perturbation * noise


def _dropout_key(image: DrawnImage, _: TrainSettings) -> np.ndarray:
    (key,) = derive(image.key, "dropout").astype(np.uint32)
    return np.array(key, np.int64)


CONDITIONS = {
    "geometry": Condition(_geometry),
    "perturbation": Condition(_perturbation, lambda settings: settings.input_perturbation, is_spatial=True),
    "dropout_keys": Condition(_dropout_key, lambda settings: settings.drops_out),
}


def conditions_of(images: Sequence[DrawnImage], settings: TrainSettings) -> dict[str, Tensor]:
    conditions = {}
    for name, condition in CONDITIONS.items():
        if condition.is_used(settings):
            values = [condition.of_image(image, settings) for image in images]
            conditions[name] = torch.from_numpy(np.stack(values))
    return conditions
