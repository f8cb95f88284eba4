"""What the nodes and the tab show of an image: its picture, and its caption piece by piece."""

import base64
import io
import os
from functools import lru_cache
from typing import NamedTuple

from PIL import Image, ImageDraw

from ..captions.draft import Fate, Role
from ..errors import TagloomError
from .buckets import Framing
from .caption_set import CaptionSet
from .images import load_pixels

LEGEND = {
    "main": "main prompt",
    "kept": "kept",
    "shuffled": "shuffled",
    "tag": "in written order",
    "cut": "cut",
    "out": "dropped out",
}
_ROLES = {Role.MAIN: "main", Role.KEPT: "kept", Role.TAG: "tag", Role.SHUFFLED: "shuffled", Role.TAIL: "main"}


class Chip(NamedTuple):
    text: str
    kind: str  # among LEGEND
    weight: str  # empty where it is 1


class Shown(NamedTuple):
    caption: str
    chips: list[Chip]
    fill: float  # of the token limit
    facts: str


def show_draw(captions: CaptionSet, row: int, epoch: int) -> Shown:
    """The image's first draw in that epoch."""
    alone, samples = captions.first_draw(row, epoch)
    if not len(samples.rows):
        return Shown("", [], 0, f"Epoch {epoch} · not drawn")
    draft, limit = alone.draft(samples), captions.recipe.limit.max_tokens
    (draw,) = alone.read(samples, draft)
    columns = (draft.lexicon.texts[draft.pieces], draft.roles, draft.fates, draft.weights)
    chips = [
        Chip(text, {Fate.SEEN: _ROLES[role], Fate.DROPPED_OUT: "out"}.get(fate, "cut"), f"{weight:g}" * (weight != 1))
        for text, role, fate, weight in zip(*(column[draft.real].tolist() for column in columns), strict=True)
    ]
    remarks = " · the main prompt is cut short" * draw.shortened + " · an empty caption" * (not draw.caption)
    return Shown(draw.caption, chips, draw.tokens / limit, f"Epoch {epoch} · {draw.tokens} of {limit} tokens{remarks}")


def thumbnail(path: str, side: int, framing: Framing | None = None) -> str:
    """A data URL, since hosts serve only their own folders. With `framing`, what the crop takes off is dimmed."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise TagloomError(f"cannot be read ({error.strerror})", "Load the dataset again.", path) from None
    return _thumbnail(path, side, framing, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=1024)
def _thumbnail(path: str, side: int, framing: Framing | None, *_: int) -> str:
    image, data = load_pixels(path, side), io.BytesIO()
    image.thumbnail((side, side))
    if framing:
        scale = min(image.width / framing.width, image.height / framing.height)
        left, top = round((image.width - scale * framing.width) / 2), round((image.height - scale * framing.height) / 2)
        if left or top:
            box = (left, top, image.width - left, image.height - top)
            dimmed = Image.blend(image, Image.new("RGB", image.size, "#444444"), 0.7)
            dimmed.paste(image.crop(box), box)
            ImageDraw.Draw(image := dimmed).rectangle((left, top, box[2] - 1, box[3] - 1), outline="#f97316")
    image.save(data, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
