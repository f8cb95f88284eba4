"""Datasets of 30 tags a caption, from 5,000 distinct tags of which a few are common and most are rare."""

import io
import random
from itertools import accumulate
from pathlib import Path

from PIL import Image

from tagloom.engine.captions.tokenizer import clip_vocabulary

TAGS, DISTINCT = 30, 5000


def tag_lists(count: int) -> list[list[str]]:
    chance = random.Random(0)
    words = [
        token[:-4]
        for token in clip_vocabulary()[0]
        if token.endswith("</w>") and token.isascii() and token[:-4].isalpha()
    ][500:9000]
    endings = ["", "", "", "", "", "", "", " (series)", "!"]
    tags = [
        chance.choice(" _").join(chance.sample(words, chance.choice((1, 2, 2)))) + chance.choice(endings)
        for _ in range(DISTINCT)
    ]
    commonness = list(accumulate(1 / rank**0.7 for rank in range(1, DISTINCT + 1)))
    return [list(dict.fromkeys(chance.choices(tags, cum_weights=commonness, k=2 * TAGS)))[:TAGS] for _ in range(count)]


def write_dataset(folder: Path, count: int, suffix: str) -> Path:
    folder.mkdir()
    Image.new("RGB", (512, 512)).save(picture := io.BytesIO(), "PNG")
    for number, tags in enumerate(tag_lists(count)):
        if suffix == "txt":
            text = ", ".join(["a photo", *tags])
        else:
            entries = (f"  - tag: {tag}\n    weight: {1 + place % 4 / 2}\n" for place, tag in enumerate(tags))
            text = "main_prompt: a photo\ntags:\n" + "".join(entries)
        (folder / f"{number:06d}.png").write_bytes(picture.getvalue())
        (folder / f"{number:06d}.{suffix}").write_text(text, encoding="utf-8")
    return folder
