"""The measurements of a run's saves, as its folder keeps them, and what follows from them."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..files import publishing
from ..phrases import quantity
from ..runs.account import Account
from ..runs.run import Run
from .responses import FEW_IMAGES, Response, verdict

_SLIGHT = 0.05  # of the trigger's response. Models differ a hundredfold in how much any word matters
_NEARLY = 0.9


class Suspect(NamedTuple):
    """An image that the model draws better without one of its tags."""

    name: str
    path: str
    tag: str
    response: float


class Best(NamedTuple):
    step: int
    reason: str


@dataclass(frozen=True)
class Report:
    passes: int  # that it was allowed
    trigger: str
    exposure: dict[str, tuple[int, float]]  # for each tag, its images and the share of their draws that show it
    image_count: int
    probes: list[tuple[str, str, str]]  # an image's name and path, and a tag
    steps: list[int]  # 0 is the base model
    losses: list[list[tuple[float, float]]]  # for each step and probe, with the tag and without it
    drifts: list[float]  # for each step
    held_out: list[float | None]  # likewise
    prompts: list[str]  # of the grids

    @classmethod
    def read(cls, run: Run) -> "Report | None":
        try:
            return cls(**json.loads(_path(run).read_bytes()))
        except (OSError, ValueError, TypeError):  # it can be made again
            return None

    def write(self, run: Run) -> None:
        with publishing(_path(run)) as scratch:
            scratch.write_text(json.dumps(asdict(self)), encoding="utf-8")

    def covers(self, run: Run) -> bool:
        """Whether the run has the same saves as then."""
        return self.steps[1:] == list(run.saves())

    def grids(self, run: Run) -> dict[Path, str]:
        """With their prompts."""
        return {path: prompt for number, prompt in enumerate(self.prompts) if (path := grid_at(run, number)).exists()}

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, (_, _, tag) in enumerate(self.probes):
            places.setdefault(tag, []).append(place)
        return places

    @cached_property
    def responses(self) -> dict[str, dict[int, Response]]:
        """By tag and step."""
        by_step = dict(zip(self.steps, np.array(self.losses), strict=True))
        return {
            tag: {step: Response.of(losses[places]) for step, losses in by_step.items()}
            for tag, places in self._places.items()
        }

    def records(self) -> Iterator[dict[str, Any]]:
        for step in self.steps:
            for tag, responses in self.responses.items():
                yield {"step": step, "tag": tag} | responses[step]._asdict()

    @cached_property
    def best(self) -> Best:
        saves = self.steps[1:]
        held_out = dict(zip(self.steps, self.held_out, strict=True))
        if losses := {step: loss for step in saves if (loss := held_out[step]) is not None}:
            return Best(min(losses, key=losses.__getitem__), "It has the lowest loss on the held-out images.")
        trigger = self.responses.get(self.trigger, {})
        if not (
            responding := {step: trigger[step].response for step in saves if trigger and trigger[step].is_above(0)}
        ):
            return Best(saves[-1], "It is the last, since no save answers clearly to a trigger. Train on, or add one.")
        near = [step for step, response in responding.items() if response >= _NEARLY * max(responding.values())]
        reason = "Of the saves that answer to the trigger nearly as well as any, it changes other prompts least."
        return Best(min(near, key=self.drift_at), reason)

    def drift_at(self, step: int) -> float:
        return self.drifts[self.steps.index(step)]

    @cached_property
    def _slight(self) -> float:
        sizes = {tag: abs(responses[self.best.step].response) for tag, responses in self.responses.items()}
        trigger = self.responses.get(self.trigger)
        is_clear = trigger and trigger[self.best.step].is_above(0)
        if is_clear:
            return _SLIGHT * sizes[self.trigger]
        return _SLIGHT * max(sizes.values())

    def verdict(self, tag: str) -> str:
        """At the best save, with the cause where that is known."""
        responses = self.responses[tag]
        found = verdict(responses[0], responses[self.best.step], self._slight)
        images, seen = self.exposure[tag]
        if not seen and found in ("learned", "known before"):
            if responses[0].is_above(0):
                return "known before"
            return "unclear: never seen in training"
        if found in ("learned", "known before"):
            return found
        if not seen:
            return "not learned: never seen in training"
        if images < FEW_IMAGES:
            return f"{found}: only {quantity(images, 'image')}"
        if seen < 0.5:
            return f"{found}: rarely seen"
        if images == self.image_count and tag != self.trigger:
            return f"{found}: every image has it"
        return found

    @cached_property
    def suspects(self) -> list[Suspect]:
        """The worst first, with one tag for each image.

        Every model that knows a tag is asked, since a late save may have learned a wrong one by heart.
        """
        losses = np.array(self.losses)
        responses = 1 - losses[..., 0] / losses[..., 1]
        found = []
        for places in (places for places in self._places.values() if len(places) >= FEW_IMAGES):
            own = responses[:, places]
            if (np.quantile(own, 0.25, axis=1) > self._slight).any():  # else its signs are chance
                means = own[np.median(own, 1) > self._slight].mean(0)
                pairs = zip(places, means.tolist(), strict=True)
                found += [Suspect._make([*self.probes[p], mean]) for p, mean in pairs if mean < -np.median(means) / 3]
        worst: dict[str, Suspect] = {}
        for suspect in sorted(found, key=lambda suspect: suspect.response):
            worst.setdefault(suspect.path, suspect)
        return list(worst.values())


def best_step(account: Account) -> int | None:
    """By the held-out loss, or else by a report on the saves that there are now."""
    if account.best_step:
        return account.best_step
    report = Report.read(account.run)
    return report.best.step if report and report.covers(account.run) else None


def grid_at(run: Run, number: int) -> Path:
    return run.folder / "report" / f"grid-{number + 1:02d}.png"


def _path(run: Run) -> Path:
    return run.folder / "report" / "report.json"
