"""Planning the memory beforehand, and again more tightly if the card runs out all the same."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ...families.model import Model
from ...runs.job import TrainingJob
from ...settings import TrainSettings
from ..data.batches import tokenize
from ..machine.hardware import Hardware
from ..machine.sharding import wants_sharding
from .footprint import Footprint, Workload, count_footprint
from .placement import Placement
from .storages import allowed_storages

Storages = Sequence[str | None]  # to choose among. If empty, all that the settings allow

HEADROOM = 1 << 29  # kernels' workspaces and fragmentation
OTHERS = 1 << 30  # what the CUDA context and a desktop take of a card
_PROCESS_BYTES = 3 << 30  # of RAM: Python, torch, CUDA's libraries and a state on its way to the disk


class Card(NamedTuple):
    free_bytes: int
    precision: str


class Planned(NamedTuple):
    placement: Placement
    footprint: Footprint | None = None  # None where nothing was counted


def choose_placement(
    job: TrainingJob, settings: TrainSettings, model: Model, hardware: Hardware, storages: Storages = ()
) -> Planned:
    """For this machine. `model` has no weights yet."""
    storages = storages or allowed_storages(settings)
    blocks = len(model.blocks())
    free = hardware.free_bytes()
    if wants_sharding(settings, hardware):  # every process must do the same, whatever its card has free
        by_default = settings.gradient_checkpointing is None and free is not None
        checkpointed = range(blocks if settings.gradient_checkpointing or by_default else 0)
        return Planned(replace(_as_set(settings, blocks, None), sharded=True, checkpointed=tuple(checkpointed)))
    if free is None:
        return Planned(_as_set(settings, blocks, storages[0]))
    footprint = count_footprint(job.checkpoint, settings, workload_of(job, model), hardware.precision)
    placement = fit_to_card(footprint, settings, free, storages)
    return Planned(replace(placement, graphs=placement.graphs and hardware.device.type == "cuda"), footprint)


def workload_of(job: TrainingJob, model: Model) -> Workload:
    largest = max(chain(*job.plan.framings), key=lambda framing: framing.width * framing.height)
    first = job.captions.only(job.captions.dataset.examples[:1])
    tokens, _ = tokenize(model, first, first.once())
    return Workload(largest.height, largest.width, tokens.shape[1:])


def fit_to_card(footprint: Footprint, settings: TrainSettings, free: int, storages: Storages = ()) -> Placement:
    """The first of the choices that fits, or else the leanest."""
    choices = list(_choices(footprint, settings, storages or allowed_storages(settings)))
    fitting = (placement for placement in choices if HEADROOM + footprint.peak(placement) <= free)
    placement = _counted(next(fitting, None) or min(choices, key=footprint.peak), footprint, free)
    if settings.cuda_graphs is None:
        wants_graphs = settings.autotune
    else:
        wants_graphs = settings.cuda_graphs
    return replace(placement, graphs=wants_graphs and not (settings.trains_base or placement.swapped))


def tighter(footprint: Footprint, settings: TrainSettings, placement: Placement) -> Placement | None:
    """With the same arithmetic and the same fast ways. None if there is none."""
    held = placement.needed_bytes - HEADROOM
    less = HEADROOM + held - max(HEADROOM, held // 10)
    leaner = fit_to_card(footprint, settings, less, [placement.storage])
    if leaner.needed_bytes >= placement.needed_bytes:
        return None
    memory = {name: getattr(leaner, name) for name in ("images_at_once", "checkpointed", "swapped")}
    placement = replace(placement, **memory, graphs=placement.graphs and leaner.graphs)
    return _counted(placement, footprint, placement.free_bytes)


def _counted(placement: Placement, footprint: Footprint, free: int) -> Placement:
    return replace(
        placement,
        needed_bytes=HEADROOM + footprint.peak(placement),
        pass_bytes=footprint.pass_bytes(placement),
        free_bytes=free,
        ram_bytes=_PROCESS_BYTES + footprint.in_ram(placement),
    )


def _choices(footprint: Footprint, settings: TrainSettings, storages: Storages) -> Iterator[Placement]:
    """Splitting the batch is nearly free. Checkpointing costs time, fewer bits exactness, swapping time and RAM."""
    order = footprint.activations.by_saving()
    preferred, *others = storages
    saving = [name for name in others if name and footprint.storages[name].savings.any()]
    fewest = settings.batch_size if settings.fused_backward else 1  # it updates in every pass
    for storage in (preferred, *saving):
        placement = _as_set(settings, len(order), storage)
        for images in range(settings.batch_size, fewest - 1, -1):
            placement = replace(placement, images_at_once=images)
            yield placement
        if settings.gradient_checkpointing is None:
            for count in range(1, len(order) + 1):
                placement = replace(placement, checkpointed=tuple(order[:count]))
                yield placement
    if settings.blocks_to_swap is None and not (settings.trains_base or settings.cuda_graphs):
        for count in range(1, len(order) + 1):
            yield replace(placement, swapped=_spread(len(order), count))


def _spread(blocks: int, count: int) -> tuple[int, ...]:
    """So many blocks, far apart: each travels while those before it compute. A larger count only adds to them."""
    return tuple(sorted(range(blocks), key=lambda number: f"{number:012b}"[::-1])[:count])


def _as_set(settings: TrainSettings, blocks: int, storage: str | None) -> Placement:
    """With only what the settings ask for."""
    return Placement(
        settings.batch_size,
        storage=storage,
        checkpointed=tuple(range(blocks)) if settings.gradient_checkpointing else (),
        swapped=_spread(blocks, settings.blocks_to_swap or 0),
        blocks=blocks,
    )
