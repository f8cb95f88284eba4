"""Grey pictures of more than 8 bits, whose numbers Pillow hands over as they are."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...errors import TagloomError

_BITS = 258
_COMPRESSION = 259
_PHOTOMETRIC = 262
_SAMPLE_FORMAT = 339  # TIFF's tags
_MIN_IS_WHITE = 0
_UNCOMPRESSED = 1
_UNSIGNED = 1
_REMEDY = "Save it as an 8-bit or 16-bit PNG."


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_eight_bits(image: Image.Image) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    is_big_endian = getattr(tags, "prefix", b"") == b"MM"
    if image.mode in ("I", "F") and is_big_endian and tags.get(_COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED:
        raise TagloomError("a compressed TIFF in a byte order that Pillow misreads", _REMEDY)
    stored = np.asarray(image)
    bits = tags.get(_BITS, (16,))[0]
    is_unsigned = tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED
    if image.mode == "I" and is_unsigned:
        stored = stored.view(np.uint32)  # Pillow knows only signed ones
    values = np.nan_to_num(stored.astype(np.float32), copy=False)
    if image.mode == "F":
        white = _white_of_floats(values)
    elif is_unsigned:
        white = 2**bits - 1
    else:
        white = 2 ** (bits - 1) - 1
    if image.mode == "I" and bits == 32:  # programs also put 8-bit or 16-bit numbers into these
        white = next((lower for lower in (255, 65535) if values.max() <= lower), white)
    values *= 255 / white
    grey = values.clip(0, 255, out=values).round(out=values).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _MIN_IS_WHITE:
        grey = 255 - grey
    result = Image.fromarray(grey)
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(stored != image.info["transparency"]).convert("L"))
    return result


def _white_of_floats(values: NDArray[np.float32]) -> int:
    """No tag says it. Editors take 1, and let highlights go a little beyond; scripts keep the range that they read."""
    lowest = float(values.min())
    highest = float(values.max())
    for white, least, most in ((1, 0, 2), (255, 16, 255), (65535, 4096, 65535)):
        if least <= highest <= most and lowest >= -0.1 * white:
            return white
    raise TagloomError(f"its numbers run from {lowest:g} to {highest:g}, so it is unclear which is white", _REMEDY)
