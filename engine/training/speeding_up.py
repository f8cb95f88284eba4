"""Before the first step: finding the fastest way to run this job on this card."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..runs.job import Job
from .batch import Batch, Shape
from .placement.compiling import why_no_compiler
from .stepper import Stepper
from .tuning.graphs import CudaRecorder, pass_shapes
from .tuning.probe import Probe
from .tuning.record import TuningRecord
from .tuning.trials import Verdict, try_ways
from .tuning.ways import fast_ways


def speed_up(job: Job, stepper: Stepper, like: Batch, done: int) -> Iterator[str]:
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

    def shapes() -> list[Shape]:
        return pass_shapes(job, predictor.model.latent_step, hardware.team, stepper.placement.images_at_once, done)

    def passes_in_step() -> int:
        return settings.accumulation * math.ceil(settings.batch_size / stepper.placement.images_at_once)

    def verdicts() -> list[Verdict]:
        probe = Probe(predictor, stepper.blocks, like.stand_in(max(shapes(), key=math.prod)))
        ways = fast_ways(probe, stepper.placement, like.split(1)[0], tries_all)
        return list(try_ways(probe, stepper.placement, ways, record, (job.last_step - done) * passes_in_step()))

    record = TuningRecord.of(job.checkpoint, settings, hardware, stepper.placement)
    found = stepper.persevering(verdicts)
    stepper.follow(found[-1].placement if found else stepper.placement)
    yield from (verdict.describe() for verdict in found if verdict.kept or verdict.trial.failure)
    gain = math.prod(verdict.trial.gain for verdict in found if verdict.kept)
    if stepper.placement.graphs:
        trial = stepper.replay(like, shapes(), done + 1, CudaRecorder())
        gain *= trial.gain
        yield (
            f"Training without CUDA graphs: {trial.failure}."
            if trial.failure
            else f"Replaying CUDA graphs: {trial.gain:.2f} times as fast."
        )
    record.step_seconds = passes_in_step() * record.plain_seconds / gain
    record.save()
