"""Between Pillow's images and ComfyUI's IMAGE: a tensor [batch, height, width, channel] in 0..1."""

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image, ImageOps


def to_tensor(images: Iterable[Image.Image]) -> torch.Tensor:
    """A batch has one size, so smaller images get a border."""
    pictures = list(images)
    size = max(picture.width for picture in pictures), max(picture.height for picture in pictures)
    framed = (picture if picture.size == size else ImageOps.pad(picture, size) for picture in pictures)
    return torch.from_numpy(np.stack([np.asarray(picture) for picture in framed])).float() / 255


def from_tensor(image: torch.Tensor) -> Image.Image:
    levels = (image.float().clamp(0, 1) * 255).round().byte()
    return Image.fromarray(levels.squeeze(2).cpu().numpy())
