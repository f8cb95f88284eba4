"""Deciding whether a step fits the card."""

from ..runs.run import Job
from .step import Trainer

_HEADROOM = 1 << 30  # kernels' workspaces and fragmentation


def needs_checkpointing(job: Job, trainer: Trainer) -> bool:
    """Decided beforehand: Windows does not report a full card, it spills into RAM and crawls."""
    if job.settings.gradient_checkpointing is not None:
        return job.settings.gradient_checkpointing
    free = trainer.hardware.free_bytes()
    if free is None:
        return False
    trained = sum(parameter.numel() for parameter in trainer.parameters)
    pixels = job.settings.batch_size * job.resolution**2
    activations = pixels * trainer.model.activation_bytes * trainer.hardware.dtype.itemsize // 2
    if job.settings.mode == "full":  # every layer keeps its input, and autocast a copy of its weights
        activations = 2 * activations + 2 * trained
    return activations + 12 * trained + _HEADROOM > free  # a gradient and two moments for each weight
