"""How much a tag lowers the loss on its images, and what that says of it. docs/report.md gives the method."""

import math
from typing import NamedTuple

import numpy as np

FEW_IMAGES = 3
_SURE = 2  # standard errors


class Response(NamedTuple):
    images: int
    response: float
    error: float | None  # None for a single image

    @classmethod
    def of(cls, losses: np.ndarray) -> "Response":
        """From each image's loss with the tag and without it. The error is that of a ratio, by the delta method."""
        count = len(losses)
        with_tag, without_tag = losses.mean(0)
        ratio = with_tag / without_tag
        if count < 2:
            return cls(count, float(1 - ratio), None)
        residuals = losses[:, 0] - ratio * losses[:, 1]
        error = residuals.std(ddof=1) / math.sqrt(count) / without_tag
        return cls(count, float(1 - ratio), float(error))

    @property
    def margin(self) -> float:
        return math.inf if self.error is None else _SURE * self.error

    def is_above(self, level: float) -> bool:
        return self.response - self.margin > level

    def is_below(self, level: float) -> bool:
        return self.response + self.margin < level


def verdict(base: Response, trained: Response, slight: float) -> str:
    """`slight` is the least response that counts."""
    if trained.is_above(0) and trained.response >= slight:
        has_grown = trained.response - base.response > max(math.hypot(trained.margin, base.margin), slight)
        if has_grown or not base.is_above(0):
            return "learned"
        return "known before"
    return "not learned" if trained.is_below(slight) else "unclear"
