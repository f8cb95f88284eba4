"""How far a model's timesteps are shifted towards heavy noise."""

import math
from collections.abc import Callable

Shift = float | Callable[[int, int], float]  # a rule takes the picture's patches, and a sample's steps


def growing_shift(patches: int, steps: int, most_patches: int = 4096) -> float:
    """FLUX's rule: its logarithm grows from 0.5 at 256 patches to 1.15 at the most."""
    return math.exp(0.5 + 0.65 * (patches - 256) / (most_patches - 256))
