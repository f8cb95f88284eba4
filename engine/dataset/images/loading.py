"""Turning image files into upright sRGB pixels."""

import base64
import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import NamedTuple

from PIL import Image, ImageChops, ImageCms, ImageOps

from ...errors import TagloomError, blaming
from ...files import opened_within
from .deep_grey import is_deep_grey, to_eight_bits
from .pixel_budget import PixelBudget

MAX_PIXELS = 200_000_000
_MAX_BYTES = 1_000_000_000
COMMON_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp")
_NEVER = {".txt", ".caption", ".yaml", ".yml", ".npz"}
# Pillow recognises these, but they are data, video or programs for another renderer.
_NOT_PICTURES = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "MPEG", "WMF"}
_BUDGET = PixelBudget(MAX_PIXELS)
Shrink = Callable[[Image.Image], Image.Image]
_ORIENTATION = 0x0112
_GLANCE = 256  # pixels a side, sampled for a likeness
_MASK_ENDINGS = ("-masklabel.png", ".mask.png")
_SIDE_PICTURES = ("-masklabel", "-condlabel")  # OneTrainer's

# Pillow's own guard refuses at 179 megapixels, below our limit, and warns where we refuse.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class Picture(NamedTuple):
    width: int  # upright
    height: int
    digest: str  # of the file's content
    mask: str = ""  # likewise, of its mask file, where masks are used
    likeness: str = ""  # 8 by 8 pixels in base64, for finding copies. Run folders do not hold it


@cache
def _suffixes() -> set[str]:
    formats = Image.registered_extensions().items()
    return {suffix for suffix, kind in formats if kind in Image.OPEN and kind not in _NOT_PICTURES}


def is_image(name: str) -> bool:
    stem, suffix = os.path.splitext(name.lower())
    if name.lower().endswith(_MASK_ENDINGS) or stem.endswith(_SIDE_PICTURES):
        return False
    return suffix in COMMON_SUFFIXES or (suffix not in _NEVER and suffix in _suffixes())


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    """Its header alone is read."""
    try:
        with blaming(path), closing(Image.open(path)) as image:  # Pillow 9 cannot exit an image that is closed
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise TagloomError(f"larger than {MAX_PIXELS // 10**6} megapixels", "Scale it down.", path) from None
    except Image.UnidentifiedImageError:
        raise TagloomError("not an image that can be read", "Save it again, or remove it.", path) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise TagloomError(f"broken image ({error})", "Save it again, or remove it.", path) from None


@contextmanager
def _decoded(image: Image.Image, at_least: int | None = None) -> Iterator[None]:
    """Other threads wait with their large pictures until this one is done with, and freed."""
    if at_least:
        image.draft(None, (at_least, at_least))
    with _BUDGET.holding(image.width * image.height), closing(image):
        image.load()
        yield


def file_digest(path: str) -> str:
    digest = hashlib.sha256()
    with opened_within(path, _MAX_BYTES) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:32]


def upright_size(path: str) -> tuple[int, int]:
    return look_at(path)[:2]


def look_at(path: str) -> tuple[int, int, str]:
    """Its upright size and its likeness. It decodes the whole file, because a cut-off file has a good header."""
    with _opened(path) as image:
        width, height = image.size
        with _decoded(image, at_least=_GLANCE // 2):
            if is_deep_grey(image):
                to_eight_bits(image)  # it may refuse
            if image.format == "TIFF":  # Pillow turns these as it loads them
                width, height = image.size
            elif image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
                width, height = height, width
            return width, height, _likeness(image)


def _likeness(image: Image.Image) -> str:
    small = image.resize((min(image.width, _GLANCE), min(image.height, _GLANCE)), Image.Resampling.NEAREST)
    small.info.pop("icc_profile", None)  # slow, and a copy mostly keeps its numbers
    if is_deep_grey(small):
        return ""
    pixels = _on_white(*_layers(small)).resize((8, 8), Image.Resampling.BOX)
    return base64.b64encode(pixels.tobytes()).decode("ascii")


def load_pixels(path: str, shrink: Shrink = Image.Image.copy, at_least: int | None = None) -> Image.Image:
    """`shrink` makes a new picture of the whole one. With `at_least`, a JPEG may be decoded at just that size."""
    with _opened(path) as file, _decoded(file, at_least):
        return shrink(_on_white(*_layers(file)))


def mask_file(path: str) -> str | None:
    return next(filter(os.path.isfile, (os.path.splitext(path)[0] + ending for ending in _MASK_ENDINGS)), None)


def has_alpha(path: str) -> bool:
    with _opened(path) as image:
        return _has_alpha(image)


def load_mask(path: str, shrink: Shrink = Image.Image.copy) -> Image.Image:
    """White where the image at `path` counts: as its mask file says, or else as its alpha does."""
    mask = mask_file(path)
    with _opened(mask or path) as file, _decoded(file):
        image, alpha = _layers(file)
        if not mask:
            return shrink(alpha or Image.new("L", image.size, "white"))
        grey = image.convert("L")
        if alpha:
            grey = ImageChops.multiply(grey, alpha)
        return shrink(grey)


def _has_alpha(image: Image.Image) -> bool:
    return image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info


def _on_white(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    if alpha:
        return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def _layers(file: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours and the alpha. Pixels are copied only where they change."""
    image = file
    if file.format != "TIFF" and file.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(file)
    if is_deep_grey(image):
        image = to_eight_bits(image)
    alpha = None
    if _has_alpha(image):
        alpha = image.convert("RGBA").getchannel("A")
    return _srgb(image, file.info.get("icc_profile")), alpha


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGBA").convert("L" if image.mode == "LA" else "RGB")
    if profile:
        # Viewers ignore a profile that is damaged or does not fit the pixels, and so do we.
        with suppress(ImageCms.PyCMSError):
            target = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), target, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
