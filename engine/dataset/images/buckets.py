"""Aspect buckets: the size each image trains at, and the crop that takes it there."""

import math
from functools import cache
from typing import NamedTuple

from PIL import Image, ImageOps

_MAX_ASPECT = 4


class Framing(NamedTuple):
    """An image is scaled to cover its bucket, and cropped in the middle."""

    width: int
    height: int
    left: int  # of the crop, in scaled pixels
    top: int


@cache
def bucket_sizes(resolution: int) -> list[tuple[int, int]]:
    """Sizes of at most `resolution` squared pixels. Sides are multiples of 64 from 512 up, finer below."""
    step = next(s for s in (64, 32, 16, 8) if s * 8 <= resolution and resolution % s == 0)
    pairs = [(short, resolution**2 // short // step * step) for short in range(step, resolution + 1, step)]
    pairs = [(short, long) for short, long in pairs if long <= short * _MAX_ASPECT]
    return sorted({*pairs, *(pair[::-1] for pair in pairs)})


@cache
def frame(width: int, height: int, resolution: int) -> Framing:
    across, down = min(bucket_sizes(resolution), key=lambda size: abs(math.log(size[0] * height / (size[1] * width))))
    scale = max(across / width, down / height)
    return Framing(across, down, round((width * scale - across) / 2), round((height * scale - down) / 2))


def fit(image: Image.Image, framing: Framing) -> Image.Image:
    return ImageOps.fit(image, (framing.width, framing.height), Image.Resampling.LANCZOS)
