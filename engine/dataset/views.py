"""What the nodes and the tab show of an image: its picture, and its caption piece by piece."""

import base64
import io
import os
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ..captions.caption import Caption, parse_caption
from ..captions.draft import Role, TagStatus
from ..errors import TagloomError
from ..files import MAX_TEXT_BYTES
from .caption_set import CaptionSet
from .dataset import Dataset, Example
from .exposure import Exposure, measure_exposure
from .formats.layers import Layer, merge, own
from .formats.yaml_captions import read_yaml_layer
from .images.buckets import Framing
from .images.loading import load_pixels

LEGEND = {
    "main": "main prompt",
    "kept": "kept",
    "shuffled": "shuffled",
    "tag": "in written order",
    "sentence": "sentence",
    "cut": "cut",
    "out": "dropped out",
}
_ROLES = {
    Role.MAIN: "main",
    Role.KEPT: "kept",
    Role.TAG: "tag",
    Role.SHUFFLED: "shuffled",
    Role.TAIL: "main",
    Role.SENTENCE: "sentence",
}


class Chip(NamedTuple):
    text: str
    kind: str  # among LEGEND, or "limit" for the point where that falls
    weight: str  # empty where it is 1


class Shown(NamedTuple):
    caption: str
    chips: list[Chip]
    fill: float  # of the token limit
    facts: str


def show_draw(captions: CaptionSet, row: int, epoch: int) -> Shown:
    """The image's first draw in that epoch."""
    alone, picks = captions.first_draw(row, epoch)
    if not len(picks.rows):
        return Shown("", [], 0, f"Epoch {epoch} · not drawn")
    draft = alone.draft(picks)
    limit = captions.recipe.limit.room
    (draw,) = alone.read(picks, draft)
    roles = np.where(draft.sentences, Role.SENTENCE, draft.roles)
    columns = (draft.lexicon.texts[draft.pieces], roles, draft.statuses, draft.weights)
    cells = zip(*(column[draft.real].tolist() for column in columns), strict=True)
    chips = []
    for text, role, status, weight in cells:
        styles = {TagStatus.SEEN: _ROLES[role], TagStatus.DROPPED_OUT: "out"}
        shown_weight = "" if weight == 1 else f"{weight:g}"
        chips.append(Chip(text, styles.get(status, "cut"), shown_weight))
    if first_cut := next((place for place, chip in enumerate(chips) if chip.kind == "cut"), 0):
        chips.insert(first_cut, Chip("limit", "limit", ""))
    remarks = " · the main prompt is cut short" if draw.shortened else ""
    if not draw.caption:
        remarks += " · an empty caption"
    return Shown(draw.caption, chips, draw.tokens / limit, f"Epoch {epoch} · {draw.tokens} of {limit} tokens{remarks}")


def own_exposure(captions: CaptionSet, row: int) -> Exposure:
    """Of one image's tags, over as many draws as can be made at once."""
    example = captions.dataset.examples[row]
    most = 200 if captions.recipe.variants.varies(example.caption) else 1000
    draws = min(max(32_000 // (len(example.caption.tags) + 2), 50), most)
    return measure_exposure(captions.only([example._replace(multiply=draws)]), 0, 1)


def typed_caption(text: str, separator: str | None, keep_sentences: bool = True) -> Dataset:
    """A dataset of one caption without an image: YAML if it has that format's keys, else text."""
    if len(text) > MAX_TEXT_BYTES:
        raise TagloomError("This text is larger than a caption file may be", "Shorten it.")
    if not re.search(r"(?im)^\s*(main_prompt|tags) *:", text):
        return Dataset((Example("", "", parse_caption(text, separator, keep_sentences)),))
    layer, warnings = read_yaml_layer("The YAML", text, separator)
    return Dataset((merge("", "", [own(layer), Layer(Caption(), {})]),), warnings=tuple(warnings))


def data_url(image: Image.Image) -> str:
    """Hosts serve only their own folders, so pictures travel within the page."""
    image.save(data := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()


def thumbnail(path: str, side: int, framing: Framing | None = None) -> Image.Image:
    """With `framing`, what the crop takes off is dimmed."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise TagloomError(f"cannot be read ({error.strerror})", "Load the dataset again.", path) from None
    return _thumbnail(path, side, framing, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=512)
def _thumbnail(path: str, side: int, framing: Framing | None, *_: int) -> Image.Image:
    def shrink(whole: Image.Image) -> Image.Image:
        whole.thumbnail((side, side))
        return whole.copy()

    image = load_pixels(path, shrink, at_least=side)
    if framing:
        scale = min(image.width / framing.width, image.height / framing.height)
        left = round((image.width - scale * framing.width) / 2)
        top = round((image.height - scale * framing.height) / 2)
        if left or top:
            box = (left, top, image.width - left, image.height - top)
            dimmed = Image.blend(image, Image.new("RGB", image.size, "#444444"), 0.7)
            dimmed.paste(image.crop(box), box)
            ImageDraw.Draw(image := dimmed).rectangle((left, top, box[2] - 1, box[3] - 1), outline="#f97316")
    image.info.clear()  # such as where a photograph was taken
    return image
