"""What a job would hold where, before any weight is read."""

from collections.abc import Iterator
from pathlib import Path

import psutil
from tqdm import tqdm

from ..families.table import family_of, open_model
from ..jobs.serving import JobContext
from ..runs.job import TrainingJob
from ..runs.run import Run
from .machine.hardware import choose_hardware, wait_for_cards
from .placement.footprint import count_footprint
from .placement.planner import OTHERS, Card, choose_placement, fit_to_card, workload_of
from .starting import describe_placement
from .tuning.record import TuningRecord

_GIB = 2**30


def estimate(context: JobContext, folder: str, card_size: float | None) -> None:
    """For the run in `folder`, on a card of so many GB, or else on this machine's."""
    job = Run(Path(folder)).job()
    if not card_size:  # what another job leaves free would say nothing
        wait_for_cards(job.settings, context)
    context.count("Planning")
    for line in _lines(job, card_size):
        context.answer(line)


def _lines(job: TrainingJob, card_size: float | None) -> Iterator[str]:
    settings = job.settings
    hardware = None
    if card_size:
        precision = "bf16" if settings.precision == "auto" else settings.precision
        card = Card(int(card_size * _GIB) - OTHERS, precision)
        yield f"On a card of {card_size:g} GB in {precision}, of which the desktop and CUDA take about 1 GB:"
    else:
        hardware = choose_hardware(settings)
        free = hardware.free_bytes()
        card = Card(free or psutil.virtual_memory().available, hardware.precision)
        yield f"On {hardware.describe()}:"
    family_of(job.checkpoint).check_precision(settings, card.precision)
    model = open_model(job.checkpoint, settings)
    footprint = count_footprint(job.checkpoint, settings, workload_of(job, model), card.precision)
    if hardware and hardware.device.type != "cuda":
        placement = choose_placement(job, settings, model, hardware).placement
        needed = footprint.peak(placement) + footprint.text_encoders
        yield f"By count, training needs {needed / _GIB:.1f} GB of RAM."
        yield "There is no NVIDIA GPU to plan for. To plan for one, give its size: --card 12"
        return
    placement = fit_to_card(footprint, settings, card.free_bytes)
    yield from describe_placement(job, placement)
    if not (placement.storage or placement.swapped):
        yield f"The model stays on the card: {footprint.weights / _GIB:.1f} GB."
    if footprint.text_encoders:
        yield f"The text encoders stay in RAM: {footprint.text_encoders / _GIB:.1f} GB."
    if placement.graphs:
        yield "Steps are replayed as CUDA graphs."
    if hardware and (pace := TuningRecord.of(job, settings, hardware, placement).step_seconds):
        steps = job.last_step - job.first_step
        yield f"At {pace:.2f} s a step, it takes about {tqdm.format_interval(steps * pace)}, without samples and saves."
    else:
        yield "How long it takes is known once a run like this has started on that card."
