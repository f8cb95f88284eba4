"""A small drawn dataset and a tiny model, for trying everything without a download or a GPU."""

from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

FAMILIES = ("sd15", "sd2", "sdxl")
SETTINGS = {"shuffle_tags": True, "keep_tags": 1, "steps": 60, "batch_size": 2, "rank": 4, "learning_rate": 3e-3}
_COLOURS = {"red": "#d63a32", "green": "#2f9e55", "blue": "#2f62d6", "yellow": "#f0c419"}
_CORNERS = {"circle": 60, "square": 4, "triangle": 3}
_FORMATS = {"square": (128, 128), "wide": (160, 104), "tall": (104, 160)}


def write_dataset(folder: Path) -> None:
    """Twelve shapes, captioned in all three ways: text files, weighted YAML and file names."""
    folder.mkdir(parents=True)
    for number, (shape, colour) in enumerate(product(_CORNERS, _COLOURS)):
        layout, (width, height) = list(_FORMATS.items())[number % 3]
        ground, large = ("white", "black")[number % 2], number % 4 < 2
        image = Image.new("RGB", (width, height), ground)
        circle = (width / 2, height / 2, 44 if large else 26)
        ImageDraw.Draw(image).regular_polygon(circle, _CORNERS[shape], fill=_COLOURS[colour])
        main, tags = f"a {shape}", [colour, "large" if large else "small", f"{ground} background", f"{layout} picture"]
        stem = f"{colour}_{shape}"
        if shape == "circle":
            (folder / f"{stem}.txt").write_text(", ".join([main, *tags]) + "\n", encoding="utf-8")
        elif shape == "square":
            entries = "".join(f"  - tag: {tag}\n    weight: {w}\n" for tag, w in zip(tags, (4, 2, 1, 0.3), strict=True))
            (folder / f"{stem}.yaml").write_text(f"main_prompt: {main}\ntags:\n{entries}", encoding="utf-8")
        else:
            stem = ", ".join([main, *tags]) + "_001"
        image.save(folder / f"{stem}.png")


def write_model(folder: Path, family: str) -> None:
    from .models.sd.blank import blank_configs, write_blank_model

    write_blank_model(folder, family, blank_configs(family, tiny=True))
