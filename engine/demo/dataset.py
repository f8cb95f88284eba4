"""The demo's dataset, and how the demo trains on it."""

from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

from ..families.spec import FamilySpec
from ..families.table import DEFAULT_FAMILY
from ..jobs.kind import JobKind
from .shapes import COLOURS, GROUNDS, RADII, SHAPES, Scene

WRITING_MODEL = JobKind("the demo", "tagloom.engine.demo.model:write_model_as_job", loads_models=True)
CONCEPT = "a zib"  # a cross, which the demo model has never seen
PROMPTS = (
    f"{CONCEPT}, red, large, white background",
    f"{CONCEPT}, yellow, large, black background",
    f"{CONCEPT}, blue, large, white background",
    "a circle, green, large, black background",
)
SETTINGS = {
    "shuffle_tags": True,
    "keep_tags": 1,
    "steps": 300,
    "batch_size": 4,
    "rank": 8,
    "learning_rate": 3e-3,
    "sample_prompts": "\n".join(PROMPTS),
    "sample_cfg": 2,
    "log_captions": True,
}
_FORMATS = {"square": (128, 128), "wide": (160, 104), "tall": (104, 160)}


def settings_for(family: FamilySpec) -> dict[str, Any]:
    """The other families' models have random weights: there is nothing to see, so they train briefly."""
    if family is DEFAULT_FAMILY:
        return SETTINGS
    return SETTINGS | {"steps": 60, "batch_size": 2, "rank": 4, "samples": False, "resolution": family.demo_resolution}


def write_dataset(folder: Path) -> None:
    write_shapes(folder)
    looks = list(product(COLOURS, RADII, GROUNDS))
    _write_scenes(folder / "zib", (Scene("cross", *look) for look in looks))
    # Without reminders, the model would turn every shape into a cross.
    reminders = []
    for number, shape in enumerate(SHAPES):
        for copy in range(4):
            look = looks[(7 * number + 5 * copy + 2) % 20]
            reminders.append(Scene(shape, *look))
    _write_scenes(folder / "reminders", reminders)


def write_shapes(folder: Path) -> None:
    """Twelve known shapes, captioned in all three ways: text files, weighted YAML and file names."""
    folder.mkdir(parents=True)
    for number, (shape, colour) in enumerate(product(SHAPES[:3], list(COLOURS)[:4])):
        layout, size = list(_FORMATS.items())[number % 3]
        shape_size = "large" if number % 4 < 2 else "small"
        scene = Scene(shape, colour, shape_size, GROUNDS[number % 2])
        main = f"a {shape}"
        tags = [*scene.tags, f"{layout} picture"]
        stem = f"{colour}_{shape}"
        if shape == "circle":
            (folder / f"{stem}.txt").write_text(", ".join([main, *tags]) + "\n", encoding="utf-8")
        elif shape == "square":
            entries = "".join(f"  - tag: {tag}\n    weight: {w}\n" for tag, w in zip(tags, (4, 2, 1, 0.3), strict=True))
            (folder / f"{stem}.yaml").write_text(f"main_prompt: {main}\ntags:\n{entries}", encoding="utf-8")
        else:
            stem = ", ".join([main, *tags]) + "_001"
        scene.draw(*size).save(folder / f"{stem}.png")


def _write_scenes(folder: Path, scenes: Iterable[Scene]) -> None:
    folder.mkdir()
    for number, scene in enumerate(scenes, 1):
        main = CONCEPT if scene.shape == "cross" else f"a {scene.shape}"
        scene.draw(128, 128).save(folder / f"{number:02d}.png")
        (folder / f"{number:02d}.txt").write_text(", ".join([main, *scene.tags]) + "\n", encoding="utf-8")
