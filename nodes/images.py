"""Between Pillow's images and ComfyUI's IMAGE: a tensor [batch, height, width, channel] in 0..1."""

from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image


def to_tensor(images: Iterable[Image.Image]) -> torch.Tensor:
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).float() / 255


def from_tensor(image: torch.Tensor) -> Image.Image:
    return Image.fromarray((image.float().clamp(0, 1) * 255).round().byte().squeeze(2).cpu().numpy())
