"""One report of all that is wrong or doubtful in a dataset, and of how it will be trained."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from ...errors import Problem
from ...phrases import quantity
from ...settings import TrainSettings
from .. import survey
from ..caption_set import CaptionSet
from ..images.buckets import Framing
from ..images.loading import Picture
from ..length import steps_for_epochs
from ..plan import DEFAULT_RESOLUTION, Plan
from . import content
from .copies import duplicates
from .rules import preview_warnings, unfilled_trigger


@dataclass(frozen=True)
class Check:
    captions: CaptionSet  # as `survey` left them
    pictures: Sequence[Picture]
    settings: TrainSettings

    @classmethod
    def of(
        cls,
        captions: CaptionSet,
        settings: TrainSettings,
        counter: survey.Counter | None = None,
        memory: survey.Memory | None = None,
    ) -> "Check":
        """It opens every image. The resolution defaults to SD 1.5's."""
        dataset, pictures = survey.survey(captions.dataset, counter, settings.masked_loss, memory)
        if dataset.skip_bad_files and dataset.examples:
            dataset = dataset.accepted()
        return cls(replace(captions, dataset=dataset), pictures, settings)

    @property
    def resolution(self) -> int:
        return self.settings.resolution or DEFAULT_RESOLUTION

    @property
    def framings(self) -> Sequence[Framing]:
        return self.plan.framings[0]

    @cached_property
    def plan(self) -> Plan:
        return Plan.of(self.captions, self.pictures, self.settings)

    @cached_property
    def warnings(self) -> list[Problem]:
        dataset = self.captions.dataset
        return [
            *preview_warnings(self.captions),
            *dataset.remarks,
            *filter(None, [unfilled_trigger(self.captions)]),
            *content.unsplit_tags(dataset.examples),
            *duplicates(dataset.examples, self.pictures),
            *content.uneven_folders(dataset.examples),
            *content.small_images(dataset.examples, self.pictures, self.framings),
            *content.caption_problems(self.captions),
        ]

    @cached_property
    def facts(self) -> dict[str, Any]:
        examples = self.captions.dataset.examples
        folders = Counter((posixpath.dirname(e.name) or ".", e.multiply) for e in examples if e.multiply)
        buckets = Counter((framing.width, framing.height) for framing in chain(*self.plan.framings))
        aspects = [p.width * f.height / (p.height * f.width) for p, f in zip(self.pictures, self.framings, strict=True)]
        losses = [1 - min(aspect, 1 / aspect) for aspect in aspects] or [0]
        return {
            "images": len(examples),
            "captioned_by_name": sum(1 for example in examples if example.captioned_by_name),
            "resolution": self.resolution,
            "batch_size": self.settings.global_batch,
            "steps_per_epoch": steps_for_epochs(self.plan, self.settings, 1) if examples else 0,
            "folders": [
                {"folder": name, "images": n, "repeats": times} for (name, times), n in sorted(folders.items())
            ],
            "buckets": [
                {"width": width, "height": height, "images": n} for (width, height), n in buckets.most_common()
            ],
            "crop_loss": {"mean": sum(losses) / len(losses), "max": max(losses)},
        }

    def to_json(self) -> dict[str, Any]:
        problems = {"errors": self.captions.dataset.errors, "warnings": self.warnings}
        return self.facts | {name: [problem._asdict() for problem in found] for name, found in problems.items()}

    def framing_of(self, path: str) -> Framing | None:
        return self._framings_by_path.get(path)

    @cached_property
    def _framings_by_path(self) -> dict[str, Framing]:
        return {e.path: framing for e, framing in zip(self.captions.dataset.examples, self.framings, strict=True)}

    def describe(self, most: int | None = None) -> list[str]:
        """Lines for people to read, with at most `most` warnings of each kind."""
        buckets = ", ".join(f"{b['width']}x{b['height']} ({b['images']})" for b in self.facts["buckets"])
        return [*self._problems(self.warnings, most), *self._totals(self.warnings, most, True), f"  Buckets: {buckets}"]

    def summary(self, most: int, sized: bool = True) -> list[str]:
        """The totals, then each problem. Unless `sized`, without what depends on the resolution or the token limit."""
        warnings = [warning for warning in self.warnings if sized or warning.kind not in ("small_image", "over_limit")]
        return ["\n".join(self._totals(warnings, most, sized)), *self._problems(warnings, most)]

    def _problems(self, warnings: list[Problem], most: int | None) -> Iterator[str]:
        yield from _first([f"Error: {error}" for error in self.captions.dataset.errors], most and 10 * most)
        yield from describe_warnings(warnings, most)

    def _totals(self, warnings: list[Problem], most: int | None, sized: bool) -> Iterator[str]:
        facts = self.facts
        errors = self.captions.dataset.errors
        sizes = " at {resolution} px, in batches of {batch_size}: {steps_per_epoch} steps per epoch".format_map(facts)
        images = quantity(facts["images"], "image")
        yield f"{images}{sizes if sized else ''}. Errors: {len(errors)}. Warnings: {len(warnings)}."
        if named := facts["captioned_by_name"]:
            yield f"  Captioned by their file names: {named}."
        folders = sorted(facts["folders"], key=lambda folder: folder["repeats"] == 1)
        lines = [f"  Folder {f['folder']}/: {f['images']} images x {f['repeats']:g}" for f in folders]
        if len(folders) > 1 or any(folder["repeats"] != 1 for folder in folders):
            yield from _first(lines, most and 10 * most)
        if sized:
            yield "  Cropping takes {mean:.1%} of an image on average, and {max:.1%} at most.".format(
                **facts["crop_loss"]
            )


def describe_warnings(warnings: Sequence[Problem], most: int | None) -> Iterator[str]:
    """With at most `most` of each kind."""
    for alike in by_kind(warnings):
        yield from _first([f"Warning: {warning}" for warning in alike], most)


def by_kind(problems: Sequence[Problem]) -> list[list[Problem]]:
    kinds: dict[str, list[Problem]] = {}
    for problem in problems:
        kinds.setdefault(problem.kind, []).append(problem)
    return list(kinds.values())


def _first(lines: list[str], most: int | None) -> list[str]:
    if most is None or len(lines) <= most + 1:
        return lines
    return [*lines[:most], f"  And {len(lines) - most} more like that."]
