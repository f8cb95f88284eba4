"""From a job and a state to a trainer that is ready for its next step."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from ..errors import TagloomError
from ..families.model import Model
from ..families.table import family_of, open_model
from ..jobs.events import EventWriter, Watcher
from ..jobs.failures import is_out_of_memory
from ..model_files.finder import find_checkpoint
from ..runs.job import TrainingJob
from ..runs.state import State
from ..settings import TrainSettings
from .arithmetic import kept_arithmetic
from .data.latents import LatentCache
from .machine.hardware import Hardware, choose_hardware
from .outputs.state import load_state
from .placement.loading import load_predictor
from .placement.placement import Placement
from .placement.planner import Planned, Storages, choose_placement, fit_to_card
from .step import Trainer
from .stepper import SPILLING_NOTE, Stepper

T = TypeVar("T")


class Loaded(NamedTuple):
    trainer: Trainer
    cache: LatentCache
    stepper: Stepper
    caption_bytes: int  # that were logged up to its state


def open_job(job: TrainingJob, count: Watcher) -> tuple[Model, LatentCache, Hardware]:
    """Its model, still without weights, and the filled cache."""
    hardware = choose_hardware(job.settings)
    family_of(job.checkpoint).check_precision(job.settings, hardware.precision)
    hardware.team.join(hardware.device)
    _check_base_model(job)
    model = open_model(job.checkpoint, job.settings)
    cache = LatentCache(job, model)
    for done, total in cache.fill(hardware):
        count("Encoding images", done, total)
    count("Loading the model", 0, 0)
    return model, cache, hardware


def load(job: TrainingJob, state: State | None, events: EventWriter) -> Loaded:
    """The trainer at that state, and the filled cache."""
    seed = job.captions.recipe.seed
    model, cache, hardware = open_job(job, events.count)
    settings, storages, int8_layers = kept_arithmetic(job.settings, state)
    events.note(f"{job.checkpoint.family}, {model.schedule['prediction_type']}, on {hardware.describe()}.")
    part_files = [file for file, _ in job.checkpoint.places.values() if file != job.checkpoint.path]
    if parts := dict.fromkeys(Path(file).name for file in part_files):
        events.note(f"With {', '.join(parts)}.")

    def load_as(model: Model, planned: Planned) -> Loaded:
        placement = replace(planned.placement, int8_layers=int8_layers)
        predictor, blocks = load_predictor(model, settings, hardware, placement, seed)
        trainer = Trainer(predictor, seed, placement.sharded)
        if state:
            logged = load_state(trainer.learner, state)["caption_bytes"]
        else:
            logged = 0
            trainer.adapter.begin()
            trainer.average.update(0)
        stepper = Stepper(trainer, blocks, planned._replace(placement=placement), events.note)
        return Loaded(trainer, cache, stepper, logged)

    counted = replace(settings, int8_products=True) if int8_layers else settings
    loaded = load_to_fit(job, counted, storages, model, hardware, load_as, events.note)
    hardware.keep_freed_memory()
    return loaded


def load_to_fit(
    job: TrainingJob,
    settings: TrainSettings,
    storages: Storages,
    model: Model,
    hardware: Hardware,
    load_as: Callable[[Model, Planned], T],
    note: Callable[[str], object],
) -> T:
    """If the card runs out, as when another program has taken some of it, it loads again for what the card did hold."""
    placement, footprint = choose_placement(job, settings, model, hardware, storages)
    is_confined = footprint is not None
    while True:
        for line in describe_placement(job, placement):
            note(line)
        hardware.confine(is_confined)
        try:
            # A model of its own where loading can fail, since the caller's would keep what it took of the card.
            own = open_model(job.checkpoint, settings) if footprint else model
            return load_as(own, Planned(placement, footprint))
        except RuntimeError as error:
            if not (footprint and is_confined and is_out_of_memory(error)):
                raise
            held = hardware.reserved_bytes()
        gc.collect()  # here, where the error no longer holds the model
        leaner = fit_to_card(footprint, settings, min(held, placement.needed_bytes - 1), storages)
        if leaner.needed_bytes < placement.needed_bytes:
            note("The card ran out of memory, so the model loads again with less on it.")
            placement = leaner
        else:
            note(SPILLING_NOTE)
            is_confined = False
        hardware.release_memory()


def describe_placement(job: TrainingJob, placement: Placement) -> Iterator[str]:
    yield from placement.describe(job.settings.batch_size)
    if placement.spare_bytes < 0:
        yield f"That is more than the card has free. {job.memory_advice}"
    yield from _lack_of_ram(placement.ram_bytes * job.settings.processes)


def _lack_of_ram(needed: int) -> Iterator[str]:
    memory = psutil.virtual_memory()
    free = memory.available + psutil.Process().memory_info().rss  # what this process holds is among the needed
    danger = "so training may crawl or be killed"
    if needed > memory.total:
        remedy = "Use a smaller model, or add RAM or a large paging file."
        yield f"This computer has only {memory.total / 2**30:.0f} GB of RAM, {danger}. {remedy}"
    elif needed > free:
        yield f"Only {free / 2**30:.1f} GB of RAM are free, {danger}. Close other programs."


def _check_base_model(job: TrainingJob) -> None:
    checkpoint = job.checkpoint
    if checkpoint.pickle and Path(checkpoint.pickle).exists():
        find_checkpoint(checkpoint.pickle)  # its copy may have left the cache, or be damaged
    is_there = Path(checkpoint.path).exists() and all(map(Path.exists, checkpoint.files()))
    if not is_there or checkpoint.digest() != job.checkpoint_digest:
        remedy = "Put it back and resume, or resume with model set to where it is now."
        raise TagloomError("the base model changed or is gone", remedy, job.settings.model or "")
