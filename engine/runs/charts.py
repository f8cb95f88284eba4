"""A run's losses as a chart, and its samples as a sheet."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .account import Account

WIDTH = 640
HEIGHT = 280
COLOURS = {"loss": "#f97316", "validation": "#3b82f6"}
_LEFT = 64
_RIGHT = WIDTH - 24
_TOP = 28
_BOTTOM = HEIGHT - 28
_POINTS = 100
_GREY = "#888888"
Point = tuple[float, float]


class Chart(NamedTuple):
    """Lines and words in their places, for the nodes to paint and the tab to write as SVG."""

    lines: list[tuple[list[Point], str, int]]  # with a colour and a width
    words: list[tuple[Point, str, str]]  # from the baseline's left end, with a colour

    def picture(self) -> Image.Image:
        image = Image.new("RGB", (2 * WIDTH, 2 * HEIGHT), "#222222")
        pen = ImageDraw.Draw(image)
        font = _font(24)
        for points, colour, width in self.lines:
            pen.line([(2 * x, 2 * y) for x, y in points], colour, 2 * width - 1, "curve")
        for (x, y), text, colour in self.words:
            pen.text((2 * x, 2 * y - 22), text, colour, font)
        return image


def loss_chart(accounts: Sequence[Account]) -> Chart:
    """Of runs that follow each other. The loss is averaged, because a single step's mostly shows its timestep."""
    losses = np.array([point for account in accounts for point in account.progress.losses]).reshape(-1, 2)
    parts = np.array_split(losses, min(max(len(losses) // 5, 20), _POINTS))
    validation = {step: loss for account in accounts for step, loss in account.progress.validation.items()}
    curves = {"loss": [part.mean(0) for part in parts if len(part)], "validation": sorted(validation.items())}
    shown = {name: np.array(points) for name, points in curves.items() if points}
    if not shown:
        return Chart([], [])
    every = np.concatenate(list(shown.values()))
    low = np.array([0, every[:, 1].min()])
    high = np.array([max(every[:, 0].max(), *losses[-1:, 0], 1), every[:, 1].max()])
    span = np.maximum(high - low, 1e-9)

    def place(step: float, loss: float) -> Point:
        x, y = (np.array([step, loss]) - low) / span
        return round(_LEFT + x * (_RIGHT - _LEFT), 1), round(_BOTTOM - y * (_BOTTOM - _TOP), 1)

    chart = Chart([], [((_LEFT, HEIGHT - 8), "step 0", _GREY), ((_RIGHT - 30, HEIGHT - 8), f"{high[0]:.0f}", _GREY)])
    for loss in np.linspace(low[1], high[1], 4):
        chart.lines.append(([start := place(0, loss), place(high[0], loss)], _GREY, 1))
        chart.words.append(((8, start[1] + 4), f"{loss:.4f}", _GREY))
    for number, (name, points) in enumerate(shown.items()):
        chart.lines.append(([place(*point) for point in points], COLOURS[name], 2))
        chart.words.append(((_LEFT + 60 * number, 16), name, COLOURS[name]))
    return chart


def sample_sheet(rows: Mapping[str, Sequence[Path]], side: int = 128) -> Image.Image:
    """A titled row of pictures for each entry."""
    sheet = Image.new("RGB", ((side + 8) * max(map(len, rows.values())) + 8, (side + 32) * len(rows) + 8), "#c8c8c8")
    for row, (title, paths) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((8, (top := row * (side + 32)) + 10), title, "black", _font(14))
        for column, path in enumerate(paths):
            with Image.open(path) as picture:
                sheet.paste(picture.resize((side, side)), (8 + column * (side + 8), top + 32))
    return sheet


def _font(size: int) -> Any:
    return (
        ImageFont.load_default(size) if ImageFont.load_default.__code__.co_argcount else None
    )  # sized since Pillow 10.1
