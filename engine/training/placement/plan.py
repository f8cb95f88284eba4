"""Planning the memory beforehand: Windows does not report a full card, it spills into RAM and crawls."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...families.checkpoint import Checkpoint
from ...families.model import Model
from ...runs.job import Job
from ...settings import TrainSettings
from ..data.batches import tokenize
from ..machine.hardware import Hardware
from ..machine.sharding import wants_sharding
from .footprint import Footprint, Workload, count_footprint
from .placement import Placement

HEADROOM = 1 << 29  # kernels' workspaces and fragmentation
_BESIDE_GRAPHS = 2 << 30  # graphs keep their memory, so text, samples and validation need their own


class Card(NamedTuple):
    free_bytes: int
    precision: str


def choose_placement(job: Job, model: Model, hardware: Hardware) -> Placement:
    """For this machine. `model` has no weights yet."""
    settings = job.settings
    blocks = len(model.blocks())
    free = hardware.free_bytes()
    if wants_sharding(settings, hardware):  # every process must do the same, whatever its card has free
        by_default = settings.gradient_checkpointing is None and free is not None
        checkpointed = range(blocks if settings.gradient_checkpointing or by_default else 0)
        return replace(_as_set(settings, blocks), sharded=True, checkpointed=tuple(checkpointed))
    if free is None:
        return _as_set(settings, blocks)
    placement = plan_placement(job.checkpoint, settings, workload_of(job, model), Card(free, hardware.precision))
    return replace(placement, graphs=placement.graphs and hardware.device.type == "cuda")


def workload_of(job: Job, model: Model) -> Workload:
    largest = max(job.framings, key=lambda framing: framing.width * framing.height)
    first = job.captions.only(job.captions.dataset.examples[:1])
    tokens, _ = tokenize(model, first, first.once())
    return Workload(largest.height, largest.width, tokens.shape[1:])


def plan_placement(checkpoint: Checkpoint, settings: TrainSettings, workload: Workload, card: Card) -> Placement:
    """It reads no weights and needs no GPU."""
    return fit_to_card(count_footprint(checkpoint, settings, workload, card.precision), settings, card.free_bytes)


def fit_to_card(footprint: Footprint, settings: TrainSettings, free: int) -> Placement:
    """The first of the choices that fits, or else the leanest."""
    for placement in _choices(footprint, settings):
        needed = HEADROOM + footprint.peak(placement)
        if needed <= free:
            break
    graphs = free - needed > _BESIDE_GRAPHS if settings.cuda_graphs is None else settings.cuda_graphs
    return replace(placement, graphs=graphs and not settings.trains_base, needed_bytes=needed, free_bytes=free)


def _choices(footprint: Footprint, settings: TrainSettings) -> Iterator[Placement]:
    """Splitting the batch costs next to nothing, checkpointing costs time, and 8 bits change the result."""
    order = footprint.activations.by_saving()
    placement = _as_set(settings, len(order))
    widths = [placement.eight_bit]
    if settings.base_8bit is None and footprint.eight_bit_saving:
        widths.append(True)
    fewest = settings.batch_size if settings.fused_backward else 1  # it updates in every pass
    for eight_bit in widths:
        placement = replace(placement, eight_bit=eight_bit)
        for images in range(settings.batch_size, fewest - 1, -1):
            yield replace(placement, images_at_once=images)
        if settings.gradient_checkpointing is None:
            for count in range(1, len(order) + 1):
                yield replace(placement, images_at_once=fewest, checkpointed=tuple(order[:count]))


def _as_set(settings: TrainSettings, blocks: int) -> Placement:
    """With only what the settings ask for."""
    return Placement(
        settings.batch_size,
        eight_bit=bool(settings.base_8bit),
        checkpointed=tuple(range(blocks)) if settings.gradient_checkpointing else (),
        compiled=settings.compile,
        blocks=blocks,
    )
