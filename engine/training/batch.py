"""What a pass through the model takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..families.model import Conditioning
from ..settings import TrainSettings
from .conditions import CONDITIONS, DrawnImage, conditions_of

_BY_TOKEN = ("states", "mask")  # those of a text's tensors that have an entry for each token


class Shape(NamedTuple):
    images: int
    height: int  # of the latents
    width: int
    text_length: int = 0  # 0 where the pass encodes the text itself

    @property
    def size(self) -> tuple[int, int]:
        """For sorting by the memory that a pass needs."""
        return self.images * self.height * self.width, self.text_length


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Plain tensors with all the randomness already in them: a step is a pure function of these and the weights."""

    latents: Tensor  # [batch, channels, height, width]
    noise: Tensor  # likewise
    weights: Tensor  # [batch, 1, height, width]: the mask, times the loss scale, over the number of images in the step
    timestep_quantiles: Tensor  # [batch], uniform in 0..1; the objective makes times of them
    tokens: Tensor  # [batch, rows, token]
    text: Conditioning  # empty unless the tokens were encoded ahead
    conditions: Conditioning  # those of CONDITIONS that the settings use

    @classmethod
    def of(cls, images: Sequence[DrawnImage], tokens: Tensor, text: Conditioning, settings: TrainSettings) -> "Batch":
        return cls(
            latents=_stacked([image.latents for image in images]),
            noise=_stacked([image.noise for image in images]),
            weights=_stacked([image.weights for image in images]),
            timestep_quantiles=_stacked([image.timestep_quantile for image in images]),
            tokens=tokens,
            text=text,
            conditions=conditions_of(images, settings),
        )

    @property
    def shape(self) -> Shape:
        images, _, height, width = self.latents.shape
        return Shape(images, height, width, self.text["states"].shape[1] if self.text else 0)

    def tensors(self) -> list[Tensor]:
        """In the order in which `map` meets them."""
        plain = [self.latents, self.noise, self.weights, self.timestep_quantiles, self.tokens]
        return [*plain, *self.text.values(), *self.conditions.values()]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(
            self,
            latents=change(self.latents),
            noise=change(self.noise),
            weights=change(self.weights),
            timestep_quantiles=change(self.timestep_quantiles),
            tokens=change(self.tokens),
            text={name: change(tensor) for name, tensor in self.text.items()},
            conditions={name: change(tensor) for name, tensor in self.conditions.items()},
        )

    def to(self, device: torch.device) -> "Batch":
        # Only CUDA copies from pinned memory, where not waiting is safe.
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def split(self, most: int) -> list["Batch"]:
        parts = []
        start = 0
        for size in part_sizes(len(self.latents), most):
            parts.append(self.map(itemgetter(slice(start, start + size))))
            start += size
        return parts

    def stand_in(self, shape: Shape) -> "Batch":
        """A batch of another shape with this one's first caption, for trying what a pass needs and does."""
        images, height, width, text_length = shape
        generator = torch.Generator().manual_seed(0)
        latents, noise = torch.randn(2, images, self.latents.shape[1], height, width, generator=generator)
        alike = self.map(lambda tensor: tensor[:1].repeat_interleave(images, 0))
        conditions = dict(alike.conditions)
        for name, tensor in alike.conditions.items():
            if CONDITIONS[name].is_spatial:
                conditions[name] = functional.interpolate(tensor, (height, width))
        weights = torch.full((images, 1, height, width), 1 / images)
        text = alike.text
        if text_length not in (0, self.shape.text_length):
            text = with_text_length(text, text_length)
        return replace(alike, latents=latents, noise=noise, weights=weights, text=text, conditions=conditions)


def _stacked(values: list[Any]) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


def with_text_length(text: Conditioning, length: int) -> Conditioning:
    """Cut, or filled up with tokens that its mask hides."""
    resized = dict(text)
    for name in _BY_TOKEN:
        kept = text[name][:, :length]
        resized[name] = kept.new_zeros(len(kept), length, *kept.shape[2:])
        resized[name][:, : kept.shape[1]] = kept
    return resized


def part_sizes(images: int, most: int) -> list[int]:
    parts = math.ceil(images / most)
    size, larger = divmod(images, parts)
    return [size + 1] * larger + [size] * (parts - larger)
