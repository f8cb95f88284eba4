"""Turning image files into upright sRGB pixels."""

import hashlib
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageCms, ImageOps

from ..errors import TagloomError
from ..files import read_bytes

MAX_PIXELS = 200_000_000
_MAX_BYTES = 1_000_000_000
COMMON_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp")
_NEVER = {".txt", ".caption", ".yaml", ".yml", ".npz"}
# Pillow recognises these, but they are data, video or programs for another renderer.
_NOT_PICTURES = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "MPEG", "WMF"}
_ORIENTATION = 0x0112
_MASK_ENDINGS = ("-masklabel.png", ".mask.png")

# Pillow's own guard refuses at 179 megapixels, below our limit, and warns where we refuse.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class Picture(NamedTuple):
    width: int  # upright
    height: int
    digest: str  # of the file's content
    mask: str = ""  # likewise, of its mask file, where masks are used


@cache
def _suffixes() -> set[str]:
    formats = Image.registered_extensions().items()
    return {suffix for suffix, kind in formats if kind in Image.OPEN and kind not in _NOT_PICTURES}


def is_image(name: str) -> bool:
    if name.lower().endswith(_MASK_ENDINGS):
        return False
    suffix = os.path.splitext(name)[1].lower()
    return suffix in COMMON_SUFFIXES or (suffix not in _NEVER and suffix in _suffixes())


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise TagloomError(f"larger than {MAX_PIXELS // 10**6} megapixels", "Scale it down.", path) from None
    except Image.UnidentifiedImageError:
        raise TagloomError("not an image that can be read", "Save it again, or remove it.", path) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise TagloomError(f"broken image ({error})", "Save it again, or remove it.", path) from None


def file_digest(path: str) -> str:
    return hashlib.sha256(read_bytes(path, _MAX_BYTES)).hexdigest()[:32]


def upright_size(path: str) -> tuple[int, int]:
    """Decodes the whole file, because a cut-off file has a good header."""
    with _opened(path) as image:
        width, height = image.size
        image.draft(None, (1, 1))
        image.load()
        if image.format == "TIFF":  # Pillow turns these as it loads them
            width, height = image.size
        elif image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
            width, height = height, width
        return width, height


def load_pixels(path: str, at_least: int | None = None) -> Image.Image:
    """With `at_least`, a JPEG may come back smaller, down to that many pixels a side."""
    image, alpha = _layers(path, at_least)
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def mask_file(path: str) -> str | None:
    return next(filter(os.path.isfile, (os.path.splitext(path)[0] + ending for ending in _MASK_ENDINGS)), None)


def load_mask(path: str) -> Image.Image:
    """White where the image at `path` counts: as its mask file says, or else as its alpha does."""
    image, alpha = _layers((mask := mask_file(path)) or path)
    if not mask:
        return alpha or Image.new("L", image.size, "white")
    return ImageChops.multiply(image.convert("L"), alpha) if alpha else image.convert("L")


def _layers(path: str, at_least: int | None = None) -> tuple[Image.Image, Image.Image | None]:
    """The colours and the alpha."""
    with _opened(path) as file:
        if at_least:
            file.draft(None, (at_least, at_least))
        file.load()
        image = file if file.format == "TIFF" else ImageOps.exif_transpose(file)
        profile = image.info.get("icc_profile")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
        alpha = None
        if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
            alpha = image.convert("RGBA").getchannel("A")
        return _srgb(image, profile), alpha


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGBA").convert("L" if image.mode == "LA" else "RGB")
    if profile:
        # Viewers ignore a profile that is damaged or does not fit the pixels, and so do we.
        with suppress(ImageCms.PyCMSError):
            target = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), target, outputMode="RGB") or image
    return image.convert("RGB")
