"""A picture as a row of patches, and rotary positions (Su et al., 2021) in which neighbours form the pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .layers import Rotation


def as_patches(latents: Tensor) -> Tensor:
    """[batch, patch, 4 * channels], with the channel as the outer of the two."""
    return functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def as_latents(patches: Tensor, like: Tensor) -> Tensor:
    return functional.pixel_shuffle(patches.transpose(1, 2).unflatten(2, [side // 2 for side in like.shape[2:]]), 2)


def patch_positions(latents: Tensor) -> Tensor:
    """[patch, 3]: 0, its row and its column."""
    sizes = (1, *(side // 2 for side in latents.shape[2:]))
    axes = (torch.arange(size, device=latents.device, dtype=torch.float32) for size in sizes)
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 2)


def rotation_at(positions: Tensor, widths: Sequence[int], theta: float, dtype: torch.dtype) -> Rotation:
    """For positions of shape [..., token, axis]. Each axis turns so much of a head's width."""
    steps = (torch.arange(0, width, 2, device=positions.device) / width for width in widths)
    angles = torch.cat([positions[..., axis, None, None] * theta**-own for axis, own in enumerate(steps)], -1)
    sines = angles.sin()
    return angles.cos().repeat_interleave(2, -1).to(dtype), torch.stack([-sines, sines], -1).flatten(-2).to(dtype)


def rotated(x: Tensor, rotation: Rotation) -> Tensor:
    cosines, sines = rotation
    return torch.addcmul(x * cosines, x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), sines)
