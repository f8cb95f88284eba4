"""Fitting a trainer to its machine before the first step: memory, compilation and CUDA graphs."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import torch

from ..runs.job import Job
from .batch import Batch, Shape, part_sizes
from .graphs import CudaRecorder, adopt_graphs
from .memory import checkpoint_block, count_activations, plan_memory
from .step import Trainer

_BESIDE_GRAPHS = 2 << 30  # graphs keep their memory, so text, samples and validation need their own
_MOST_GRAPHS, _BATCHES_AHEAD = 64, 5000


def tune(trainer: Trainer, job: Job, like: Batch, done: int) -> Iterator[str]:
    """Yields what the user should know. `like` is any of the job's batches."""
    settings, blocks, spare = job.settings, trainer.model.blocks(), 0
    checkpointed = list(range(len(blocks))) if settings.gradient_checkpointing else []
    if trainer.adapter.sharded:  # every process must do the same, and a pass without its backward pass upsets FSDP
        yield "The weights are sharded."
        if settings.gradient_checkpointing is None and trainer.hardware.device.type == "cuda":
            checkpointed = list(range(len(blocks)))
    elif trainer.hardware.free_bytes() is not None:
        area = max(framing.width * framing.height for framing in job.framings) // trainer.model.latent_step**2
        activations = count_activations(trainer, like, area)
        plan = plan_memory(trainer, activations, free := trainer.hardware.free_bytes() or 0)
        trainer.images_at_once, checkpointed, spare = plan.images, plan.checkpointed, free - plan.needed
        if spare < 0:
            yield f"By count, a step needs {-spare / 2**30:.1f} GB more than the card has free. {job.memory_advice}"
    if any(weight.dtype == torch.int8 for weight in trainer.model.denoiser.parameters()):
        yield "The frozen weights are held in 8 bits."
    if trainer.images_at_once < settings.batch_size:
        yield f"Each batch is split into passes of {trainer.images_at_once}, to fit the card."
    if checkpointed:
        yield f"Gradient checkpointing is on for {len(checkpointed)} of {len(blocks)} blocks."
    for number, block in enumerate(blocks):
        if settings.compile:
            block.forward = trainer.hardware.compiled(block.forward)
        if number in checkpointed:
            checkpoint_block(block)
    trainer.hardware.keep_freed_memory()
    wanted = spare > _BESIDE_GRAPHS if settings.cuda_graphs is None else settings.cuda_graphs
    if settings.cuda_graphs and trainer.hardware.device.type != "cuda":
        yield "Training without CUDA graphs: cuda_graphs needs an NVIDIA GPU."
    elif wanted and settings.mode == "lora":
        shapes = pass_shapes(trainer, job, done)
        failure = adopt_graphs(trainer, like, shapes, done + 1, CudaRecorder())
        trainer.hardware.release_memory()
        yield f"Training without CUDA graphs: {failure}." if failure else f"Replaying {len(shapes)} CUDA graphs."


def pass_shapes(trainer: Trainer, job: Job, done: int) -> list[Shape]:
    """The commonest among the coming passes. Any other runs eagerly."""
    size, step = job.settings.accumulation, trainer.model.latent_step
    coming = islice(job.plan.batches(done * size), min((job.last_step - done) * size, _BATCHES_AHEAD))
    shapes = Counter(
        (images, job.framings[samples.rows[0]].height // step, job.framings[samples.rows[0]].width // step)
        for samples in coming
        for places in trainer.hardware.team.shares(len(samples.rows), job.settings.batch_size)
        for images in part_sizes(max(len(places), 1), trainer.images_at_once)
    )
    return [shape for shape, _ in shapes.most_common(_MOST_GRAPHS)]
