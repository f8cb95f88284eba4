"""Aspect buckets: the size each image trains at, and the crop that takes it there."""

import math
from functools import cache
from typing import NamedTuple

from PIL import Image, ImageOps

from ...errors import TagloomError
from ...settings.training_groups import BucketSettings

_MAX_ASPECT = 4
_SHORTEST_SIDE = 64
USUAL_BUCKETS = BucketSettings()


class Framing(NamedTuple):
    """An image is scaled to cover its bucket, and cropped in the middle."""

    width: int
    height: int
    left: int  # of the crop, in scaled pixels
    top: int


@cache
def bucket_sizes(resolution: int, rules: BucketSettings = USUAL_BUCKETS) -> list[tuple[int, int]]:
    """Sizes of at most `resolution` squared pixels."""
    step = _step(resolution, rules)
    longest = (rules.max_bucket_side or resolution**2) // step * step
    pairs = []
    for short in range(step, resolution + 1, step):
        long = resolution**2 // short // step * step
        pairs.append((short, min(long, longest)))
    pairs = [(short, long) for short, long in pairs if (rules.min_bucket_side or 0) <= short <= long]
    if not (rules.min_bucket_side and rules.max_bucket_side):
        pairs = [(short, long) for short, long in pairs if long <= short * _MAX_ASPECT]
    if not pairs:
        remedy = "Lower bucket_step or min_bucket_side, or raise max_bucket_side."
        raise TagloomError(f"No bucket fits the resolution {resolution}", remedy)
    return sorted({*pairs, *(pair[::-1] for pair in pairs)})


def _step(resolution: int, rules: BucketSettings) -> int:
    """64 from 512 px up, and finer below."""
    fitting = (step for step in (64, 32, 16, 8) if step * 8 <= resolution and resolution % step == 0)
    return rules.bucket_step or next(fitting)


@cache
def frame(width: int, height: int, resolution: int, rules: BucketSettings = USUAL_BUCKETS) -> Framing:
    across, down = rules.only_size or _bucket(width, height, resolution, rules)
    scale = max(across / width, down / height)
    left = round((width * scale - across) / 2)
    top = round((height * scale - down) / 2)
    return Framing(across, down, left, top)


def _bucket(width: int, height: int, resolution: int, rules: BucketSettings) -> tuple[int, int]:
    sizes = bucket_sizes(resolution, rules)
    across, down = min(sizes, key=lambda size: abs(math.log(size[0] * height / (size[1] * width))))
    if rules.upscale or (across <= width and down <= height):
        return across, down
    step = _step(resolution, rules)
    least = math.ceil(_SHORTEST_SIDE / step) * step
    across = min(across, width // step * step)
    down = min(down, height // step * step)
    return max(across, least), max(down, least)


def enlargement(width: int, height: int, framing: Framing) -> float:
    return max(framing.width / width, framing.height / height)


def fit(image: Image.Image, framing: Framing) -> Image.Image:
    return ImageOps.fit(image, (framing.width, framing.height), Image.Resampling.LANCZOS)
