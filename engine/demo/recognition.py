"""Telling from a picture's pixels which scene it shows."""

from functools import cache
from itertools import product

import numpy as np
from PIL import Image, ImageColor

from .shapes import COLOURS, RADII, SHAPES, Scene

_SHIFTS = (-0.05, -0.025, 0, 0.025, 0.05)


def recognise(picture: Image.Image) -> Scene:
    """Of a square picture. Its shape is "none" unless an outline matches closely."""
    pixels = np.asarray(picture.resize((64, 64)), float)
    ground = np.median(pixels[[0, -1]], (0, 1))
    covered = np.abs(pixels - ground).max(2) > 80
    kinds, outlines = _outlines()
    overlaps = (outlines & covered).sum((1, 2)) / (outlines | covered).sum((1, 2))
    shape, size = kinds[overlaps.argmax()]
    fill = np.median(pixels[covered], 0) if covered.any() else ground
    colour = min(COLOURS, key=lambda name: np.linalg.norm(fill - ImageColor.getrgb(COLOURS[name])))
    if overlaps.max() <= 0.75:
        shape = "none"
    return Scene(shape, colour, size, "white" if ground.mean() > 127 else "black")


@cache
def _outlines() -> tuple[list[tuple[str, str]], np.ndarray]:
    cases = list(product([*SHAPES, "cross"], RADII, product(_SHIFTS, _SHIFTS)))
    pictures = (Scene(shape, "white", size, "black").draw(shift=shift) for shape, size, shift in cases)
    return [case[:2] for case in cases], np.array([np.asarray(picture)[..., 0] > 127 for picture in pictures])
