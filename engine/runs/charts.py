"""A run's losses as a chart, and its samples as a sheet."""

import math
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
_POINTS = 200
_GRID_SIDE = 512
_FAINT = "#f9731655"
_GREY = "#888888"
Point = tuple[float, float]


class Chart(NamedTuple):
    """Lines and words in their places, for the nodes to paint and the tab to write as SVG."""

    lines: list[tuple[list[Point], str, int]]  # with a colour and a width
    words: list[tuple[Point, str, str]]  # from the baseline's left end, with a colour

    def picture(self) -> Image.Image:
        image = Image.new("RGB", (2 * WIDTH, 2 * HEIGHT), "#222222")
        pen = ImageDraw.Draw(image, "RGBA")
        font = _font(24)
        for points, colour, width in self.lines:
            pen.line([(2 * x, 2 * y) for x, y in points], colour, 2 * width - 1, "curve")
        for (x, y), text, colour in self.words:
            pen.text((2 * x, 2 * y - 22), text, colour, font)
        return image


def loss_chart(accounts: Sequence[Account], last_step: float = math.inf) -> Chart:
    """Of runs that follow each other. The loss is smoothed, because a single step's mostly shows its timestep."""
    losses = np.array([point for account in accounts for point in account.progress.losses]).reshape(-1, 2)
    losses = losses[losses[:, 0] <= last_step]
    raw = np.array([part.mean(0) for part in np.array_split(losses, _POINTS) if len(part)]).reshape(-1, 2)
    validation = {step: loss for account in accounts for step, loss in account.progress.validation.items()}
    curves = {
        "loss": _smoothed(raw),
        "validation": sorted(point for point in validation.items() if point[0] <= last_step),
    }
    shown = {name: np.array(points) for name, points in curves.items() if points}
    if not shown:
        return Chart([], [])
    every = np.concatenate(list(shown.values()))
    usual = np.quantile(raw[:, 1], (0.1, 0.9)) if len(raw) else ()  # a few spikes would flatten the rest
    low = np.array([0, min([*every[:, 1], *usual])])
    high = np.array([max(every[:, 0].max(), *losses[-1:, 0], 1), max([*every[:, 1], *usual])])
    span = np.maximum(high - low, 1e-9)

    def place(step: float, loss: float) -> Point:
        x, y = np.clip((np.array([step, loss]) - low) / span, 0, 1)
        across = _LEFT + x * (_RIGHT - _LEFT)
        down = _BOTTOM - y * (_BOTTOM - _TOP)
        return round(across, 1), round(down, 1)

    chart = Chart([], [((_LEFT, HEIGHT - 8), "step 0", _GREY), ((_RIGHT - 30, HEIGHT - 8), f"{high[0]:.0f}", _GREY)])
    for loss in np.linspace(low[1], high[1], 4):
        start = place(0, loss)
        chart.lines.append(([start, place(high[0], loss)], _GREY, 1))
        chart.words.append(((8, start[1] + 4), f"{loss:.4f}", _GREY))
    if len(raw):
        chart.lines.append(([place(*point) for point in raw], _FAINT, 1))
    for number, (name, points) in enumerate(shown.items()):
        chart.lines.append(([place(*point) for point in points], COLOURS[name], 2))
        chart.words.append(((_LEFT + 60 * number, 16), name, COLOURS[name]))
    return chart


def _smoothed(points: np.ndarray) -> list[Point]:
    """By a Gaussian window of a twentieth of their number."""
    places = np.arange(len(points))
    deviation = max(len(points) / 20, 3)
    distances = (places[:, None] - places) / deviation
    weights = np.exp(-0.5 * distances**2)
    return list(zip(points[:, 0], weights @ points[:, 1] / weights.sum(1), strict=True))


def sample_sheet(rows: Mapping[str, Sequence[Path]], side: int = 128) -> Image.Image:
    """A titled row of pictures for each entry."""
    columns = max(map(len, rows.values()))
    width = (side + 8) * columns + 8
    height = (side + 32) * len(rows) + 8
    sheet = Image.new("RGB", (width, height), "#c8c8c8")
    for row, (title, paths) in enumerate(rows.items()):
        top = row * (side + 32)
        ImageDraw.Draw(sheet).text((8, top + 10), title, "black", _font(14))
        for column, path in enumerate(paths):
            with Image.open(path) as picture:
                sheet.paste(picture.resize((side, side)), (8 + column * (side + 8), top + 32))
    return sheet


def labelled_grid(
    pictures: Sequence[Sequence[Image.Image]], columns: Sequence[str], rows: Sequence[str]
) -> Image.Image:
    first = pictures[0][0]
    scale = min(max(first.size) * 3, _GRID_SIDE) / max(first.size)
    width, height = (round(side * scale) for side in first.size)
    left = 72
    top = 32
    right = left + len(columns) * (width + 4)
    bottom = top + len(rows) * (height + 4)
    grid = Image.new("RGB", (right, bottom), "#c8c8c8")
    pen = ImageDraw.Draw(grid)
    for column, title in enumerate(columns):
        pen.text((left + column * (width + 4), 6), title, "black", _font(18))
    for row, (title, own) in enumerate(zip(rows, pictures, strict=True)):
        y = top + row * (height + 4)
        pen.text((6, y + height // 2 - 9), title, "black", _font(18))
        for column, picture in enumerate(own):
            grid.paste(picture.resize((width, height), Image.Resampling.LANCZOS), (left + column * (width + 4), y))
    return grid


def _font(size: int) -> Any:
    return (
        ImageFont.load_default(size) if ImageFont.load_default.__code__.co_argcount else None
    )  # sized since Pillow 10.1
