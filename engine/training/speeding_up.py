"""Before the first step: finding the fastest way to run this job on this card."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from ..jobs.events import Watcher
from ..runs.job import TrainingJob
from .batch import Batch
from .placement.compiling import why_no_compiler
from .stepper import GraphRequest, Stepper
from .tuning.graphs import pass_shapes
from .tuning.probe import Probe
from .tuning.record import TuningRecord
from .tuning.recorder import CudaRecorder
from .tuning.trials import Verdict, try_ways
from .tuning.ways import fast_ways


def speed_up(job: TrainingJob, stepper: Stepper, like: Batch, done: int, count: Watcher) -> Iterator[str]:
    """Yields what the user should know. `like` is any of the job's batches."""
    predictor = stepper.trainer.predictor
    settings = predictor.settings
    hardware = predictor.hardware
    if settings.cuda_graphs and hardware.device.type != "cuda":
        yield "Training without CUDA graphs: cuda_graphs needs an NVIDIA GPU."
    tries_all = settings.autotune and hardware.device.type == "cuda"
    if stepper.placement.sharded:  # a pass without a whole backward pass upsets FSDP, so nothing can be tried
        stepper.follow(replace(stepper.placement, compiled=bool(settings.compile) and not why_no_compiler(hardware)))
        return
    if not (tries_all or settings.compile or settings.int8_products or stepper.placement.graphs):
        return

    shapes = cache(partial(pass_shapes, job, predictor.model, like, hardware.team, done))
    recorder = CudaRecorder() if stepper.placement.graphs else None
    record = TuningRecord.of(job, settings, hardware, stepper.placement)

    def passes_in_step() -> int:
        return settings.accumulation * math.ceil(settings.batch_size / stepper.placement.images_at_once)

    def verdicts() -> list[Verdict]:
        placement = stepper.placement
        largest = max(shapes(placement.images_at_once), key=lambda shape: shape.size)
        probe = Probe(predictor, stepper.blocks, like.stand_in(largest), recorder if placement.graphs else None)
        ways = list(fast_ways(probe, placement, like.split(1)[0], tries_all))
        return list(try_ways(probe, placement, ways, record, (job.last_step - done) * passes_in_step(), count))

    found = stepper.persevering(verdicts)
    stepper.follow(found[-1].placement if found else stepper.placement)
    yield from (verdict.describe() for verdict in found if verdict.kept or verdict.trial.failure)
    pass_seconds = record.plain_seconds
    for verdict in found:
        if verdict.kept:
            pass_seconds = verdict.trial.seconds
    if recorder and stepper.placement.graphs:
        trial = stepper.replay(GraphRequest(like, shapes, recorder, record, count), done + 1)
        pass_seconds = trial.seconds  # 0 where they failed: the ways were timed as replays, so the pace is unknown
        if trial.failure:
            yield f"Training without CUDA graphs: {trial.failure}."
        else:
            yield f"Replaying CUDA graphs: {trial.gain:.2f} times as fast."
    if not settings.trains_base:  # else a real pass does far more than a trial, which wants only a few gradients
        stepper.pace.expect(pass_seconds)
    record.step_seconds = passes_in_step() * pass_seconds
    record.save()
