"""A dataset from pictures and texts that another program hands over."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from ..captions.caption import parse_caption
from ..errors import TagloomError
from ..files import publishing
from .dataset import Dataset, Example


def captioned_pictures(
    folder: Path, pictures: Iterable[Image.Image], count: int, texts: Sequence[str], keep_sentences: bool = True
) -> Dataset:
    """One text serves all `count` pictures, or gives each a line. They are kept in `folder`, for resuming."""
    if len(texts) == 1 and count > 1:
        lines = [line for line in texts[0].splitlines() if line.strip()]
        texts = lines if len(lines) > 1 else [texts[0]] * count
    if len(texts) != count or not count:
        raise TagloomError(f"There are {count} images and {len(texts)} captions", "Give one for each, or one for all.")
    examples = []
    for number, (picture, text) in enumerate(zip(pictures, texts, strict=True), 1):
        digest = hashlib.sha256(f"{picture.mode}{picture.size}".encode() + picture.tobytes()).hexdigest()[:32]
        if not (path := folder / f"{digest}.png").exists():
            with publishing(path) as scratch:
                picture.save(scratch, "PNG", compress_level=1)
        examples.append(Example(f"image {number:06d}", str(path), parse_caption(text, keep_sentences=keep_sentences)))
    return Dataset(tuple(examples))
