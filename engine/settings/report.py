"""The settings of the report on what a run has learned. They are no part of the run."""

from dataclasses import dataclass

from .definition import Group, setting

_USUAL_PASSES = 20_000


@dataclass(frozen=True)
class ReportSettings(Group):
    passes: int | None = setting(
        None,
        "The most forward passes that it may take. More measure more tags and images. "
        "Default: 20000 up to 512 px, and 5000 at 1024 px.",
        100,
        10**7,
    )

    def budget(self, resolution: int) -> int:
        return self.passes or round(_USUAL_PASSES * min(1, 512 / resolution) ** 2)
