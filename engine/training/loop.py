"""The training loop."""

from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.finder import find_checkpoint
from ..errors import TagloomError
from ..families.table import open_model
from ..runs.events import EventWriter
from ..runs.job import Job
from ..runs.run import Run
from ..runs.state import State
from .batch import Batch
from .data.batches import steps
from .data.latents import LatentCache
from .machine.hardware import choose_hardware
from .machine.stop import Stop
from .outputs.journal import Journal
from .outputs.outputs import Outputs
from .outputs.state import load_state
from .placement.graphs import CudaRecorder, GraphFailure, pass_shapes, record_graphs
from .placement.loading import load_predictor
from .placement.plan import choose_placement
from .step import Replays, Trainer


class Loaded(NamedTuple):
    trainer: Trainer
    cache: LatentCache
    caption_bytes: int  # that were logged up to its state


def train(run: Run, events: EventWriter, stop: Stop) -> None:
    """Train from the run's latest state until its end or a stop."""
    job = run.job()
    state = run.latest_state()
    trainer, cache, logged = load(job, state, events)
    predictor = trainer.predictor
    done = state.step if state else 0
    coming = steps(job, cache, done, predictor, encode=not job.settings.train_text_encoder)
    replays: Replays = {}
    if first := next(coming, None):
        coming = chain([first], coming)
        replays = _replays(job, trainer, first.batches[0], done, events)
    with closing(Journal(run, job, events, predictor.hardware, done, logged if run.states() else 0)) as journal:
        outputs = Outputs(run, job, predictor, trainer.learner, cache, journal, stop)
        outputs.check_space(done)
        outputs.complete(done)
        stop.wait_for_saves()
        for number, step in enumerate(coming, done + 1):
            journal.record(step, trainer.step(step.batches, number, replays))
            if outputs.after(number):
                return


def load(job: Job, state: State | None, events: EventWriter) -> Loaded:
    """The trainer at that state, and the filled cache."""
    settings = job.settings
    seed = job.captions.recipe.seed
    hardware = choose_hardware(settings)
    hardware.team.join(hardware.device)
    _check_base_model(job)
    model = open_model(job.checkpoint, settings)
    cache = LatentCache(job, model)
    for done, total in cache.fill(hardware):
        events.count("Encoding images", done, total)
    events.count("Loading the model")
    placement = choose_placement(job, model, hardware)
    events.note(f"{job.checkpoint.family}, {model.schedule['prediction_type']}, on {hardware.describe()}.")
    if placement.spare_bytes < 0:
        lacking = -placement.spare_bytes / 2**30
        events.note(f"By count, a step needs {lacking:.1f} GB more than the card has free. {job.memory_advice}")
    for note in placement.describe(settings.batch_size):
        events.note(note)
    trainer = Trainer(load_predictor(model, settings, hardware, placement, seed), placement, seed)
    if state:
        logged = load_state(trainer.learner, state)["caption_bytes"]
    else:
        logged = 0
        trainer.adapter.begin()
        trainer.average.update(0)
    hardware.keep_freed_memory()
    return Loaded(trainer, cache, logged)


def _check_base_model(job: Job) -> None:
    checkpoint = job.checkpoint
    if checkpoint.pickle and Path(checkpoint.pickle).exists():
        find_checkpoint(checkpoint.pickle)  # its copy may have left the cache, or be damaged
    is_there = Path(checkpoint.path).exists() and all(map(Path.exists, checkpoint.files()))
    if not is_there or checkpoint.digest() != job.checkpoint_digest:
        remedy = "Put it back and resume, or resume with model set to where it is now."
        raise TagloomError("the base model changed or is gone", remedy, job.settings.model or "")


def _replays(job: Job, trainer: Trainer, like: Batch, done: int, events: EventWriter) -> Replays:
    """`like` is any of the job's batches."""
    predictor = trainer.predictor
    hardware = predictor.hardware
    if job.settings.cuda_graphs and hardware.device.type != "cuda":
        events.note("Training without CUDA graphs: cuda_graphs needs an NVIDIA GPU.")
    if not trainer.placement.graphs:
        return {}
    shapes = pass_shapes(job, predictor.model.latent_step, hardware.team, trainer.placement.images_at_once, done)
    batches = {shape: partial(like.stand_in, shape) for shape in shapes}
    replays: Replays = {}
    try:
        replays = record_graphs(
            trainer.run_pass, trainer.adapter.leaves, trainer.updater, batches, done + 1, CudaRecorder()
        )
        events.note(f"Replaying {len(shapes)} CUDA graphs.")
    except GraphFailure as failure:
        events.note(f"Training without CUDA graphs: {failure}.")
    hardware.release_memory()
    return replays
