"""Trying each fast way. It is kept if it gives the plain step's gradient, and is faster."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...jobs.events import Watcher
from ...jobs.failures import first_line
from ..placement.placement import Placement
from .probe import Probe
from .record import Trial, TuningRecord
from .timing import LEAST_GAIN
from .ways import COMPILING, NoChange, Unavailable, Way

_GUESS = Trial(gain=1.3, setup_seconds=120)  # for compiling, until it has been timed
_WARM_COMPILE_SECONDS = 30  # from its cache
# How far a gradient may be from the plain one. A fault makes it wholly wrong; rounding in 16 bits, by a few per cent.
_TOLERANCES = {"fp32": 0.02, "bf16": 0.15, "fp16": 0.15}
_INEXACT_TOLERANCE = 0.3


class Verdict(NamedTuple):
    way: Way
    trial: Trial
    placement: Placement  # with all that was kept so far
    kept: bool

    def describe(self) -> str:
        if self.trial.failure:
            return f"Training without {self.way.title}: {self.trial.failure}."
        if self.kept:
            return f"Training with {self.way.title}: {self.trial.gain:.2f} times as fast."
        return f"Training without {self.way.title}: {self.trial.idle or 'it gains nothing here'}."


def try_ways(
    probe: Probe, plain: Placement, ways: Sequence[Way], record: TuningRecord, passes: float, count: Watcher
) -> Iterator[Verdict]:
    """`passes` are still to be trained. What `record` holds is not tried again, and what is new goes into it."""
    placement = plain
    record.plain_seconds = record.plain_seconds or probe.seconds(plain)
    for done, way in enumerate(ways):
        count(f"Tuning {way.title}", done, len(ways))
        trial = record.trials.get(way.title)
        if trial and trial.failure:
            trial = None if way.forced else trial.recalled()
        if way.title == COMPILING and not way.forced and not _repays(trial, passes * record.plain_seconds):
            yield Verdict(way, Trial(failure="this run is too short to repay it"), placement, False)
            continue
        faster = placement
        try:
            if not trial or _is_worth_keeping(way, trial):
                faster = way.take(placement)
            if not trial:
                trial = record.trials[way.title] = _compare(probe, way, plain, placement, faster)
        except Unavailable as reason:  # in full, since it may hold a command
            trial = Trial(failure=str(reason))
        except Exception as error:  # a compiler or a kernel may raise anything
            trial = Trial(failure=first_line(error))
            # Any other cause may have been mended by the next run, as when a missing compiler is installed.
            if not probe.predictor.hardware.is_usable():
                record.trials[way.title] = trial
        record.save()  # at once: after some failures of a kernel, the process cannot go on
        if kept := _is_worth_keeping(way, trial):
            placement = faster
        yield Verdict(way, trial, placement, kept)


def _compare(probe: Probe, way: Way, plain: Placement, before: Placement, after: Placement) -> Trial:
    try:
        if way.check:
            way.check(before, after)
    except NoChange as reason:
        return Trial(idle=str(reason))
    expected = probe.measure(plain).gradient
    found = probe.measure(after)
    tolerance = _INEXACT_TOLERANCE
    if way.exact:
        tolerance = _TOLERANCES[probe.predictor.hardware.precision]
    if not (found.gradient - expected).norm() <= tolerance * expected.norm():
        return Trial(failure="it gave other gradients than the plain step")
    gain, seconds = probe.race(before, after)
    return Trial(gain, seconds, setup_seconds=max(found.first_seconds - seconds, 0))


def _is_worth_keeping(way: Way, trial: Trial) -> bool:
    return not trial.failure and (way.forced or trial.gain >= LEAST_GAIN)


def _repays(trial: Trial | None, seconds: float) -> bool:
    if trial and trial.gain < LEAST_GAIN:  # the verdict is known, and says more
        return True
    gain = (trial or _GUESS).gain
    setup_seconds = _WARM_COMPILE_SECONDS if trial else _GUESS.setup_seconds
    return seconds * (1 - 1 / gain) > setup_seconds
