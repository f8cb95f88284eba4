"""The demo's world: one coloured shape on a plain ground."""

from typing import NamedTuple

from PIL import Image, ImageDraw

COLOURS = {"red": "#d63a32", "green": "#2f9e55", "blue": "#2f62d6", "yellow": "#f0c419", "purple": "#b03ad6"}
GROUNDS = ("white", "black")
RADII = {"large": 0.42, "small": 0.27}  # of the shorter side
SHAPES = ("circle", "square", "triangle", "diamond", "ring", "bar")  # the demo model knows these, and no cross
_POLYGONS = {"circle": (60, 0), "square": (4, 0), "triangle": (3, 0), "diamond": (4, 45), "ring": (60, 0)}
_SMOOTHING = 4


class Scene(NamedTuple):
    shape: str
    colour: str
    size: str
    ground: str

    @property
    def tags(self) -> list[str]:
        return [self.colour, self.size, f"{self.ground} background"]

    def draw(self, width: int = 64, height: int = 64, shift: tuple[float, float] = (0, 0)) -> Image.Image:
        """`shift` moves the shape, in shares of the picture. A colour may also be one that Pillow knows."""
        image = Image.new("RGB", (width * _SMOOTHING, height * _SMOOTHING), self.ground)
        x = image.width * (0.5 + shift[0])
        y = image.height * (0.5 + shift[1])
        radius = min(image.size) * RADII[self.size]
        pen = ImageDraw.Draw(image)
        fill = COLOURS.get(self.colour, self.colour)
        if self.shape in _POLYGONS:
            pen.regular_polygon((x, y, radius), *_POLYGONS[self.shape], fill=fill)
        else:
            pen.rectangle((x - radius, y - radius / 3, x + radius, y + radius / 3), fill)
        if self.shape == "cross":
            pen.rectangle((x - radius / 3, y - radius, x + radius / 3, y + radius), fill)
        if self.shape == "ring":
            pen.regular_polygon((x, y, radius / 2), 60, fill=self.ground)
        return image.reduce(_SMOOTHING)
