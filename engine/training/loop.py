"""The training loop."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

from ..errors import TagloomError
from ..models.family import open_model
from ..models.finder import find_checkpoint
from ..runs.events import EventWriter
from ..runs.job import Job
from ..runs.run import Run, State
from .batches import Step, steps
from .hardware import choose_hardware
from .journal import Journal
from .latents import LatentCache
from .outputs import Outputs
from .state import load_state
from .step import Trainer
from .stop import Stop
from .tuning import tune


def train(run: Run, events: EventWriter, stop: Stop) -> None:
    """Train from the run's latest state until its end or a stop."""
    job, state = run.job(), run.latest_state()
    trainer, cache, logged = load(job, state, events)
    done = state.step if state else 0
    coming = tuned_steps(job, trainer, cache, done, events)
    with closing(Journal(run, job, events, trainer.hardware, done, logged if run.states() else 0)) as journal:
        outputs = Outputs(run, job, trainer, cache, journal, stop)
        outputs.check_space(done)
        outputs.complete(done)
        stop.wait_for_saves()
        for number, step in enumerate(coming, done + 1):
            journal.record(step, trainer.step(step.batches, number))
            if outputs.after(number):
                return


def load(job: Job, state: State | None, events: EventWriter) -> tuple[Trainer, LatentCache, int]:
    """The trainer at that state, the filled cache, and how many bytes of captions were logged up to there."""
    hardware, checkpoint = choose_hardware(job.settings), job.checkpoint
    hardware.team.join(hardware.device)
    if checkpoint.pickle and Path(checkpoint.pickle).exists():
        find_checkpoint(checkpoint.pickle)  # its copy may have left the cache, or be damaged
    if (
        not Path(checkpoint.path).exists()
        or not all(map(Path.exists, checkpoint.files()))
        or checkpoint.digest() != job.checkpoint_digest
    ):
        remedy = "Put it back and resume, or resume with model set to where it is now."
        raise TagloomError("the base model changed or is gone", remedy, job.settings.model or "")
    model = open_model(checkpoint, job.settings)
    cache = LatentCache(job, model)
    for done, total in cache.fill(hardware):
        events.count("Encoding images", done, total)
    events.count("Loading the model")
    hardware.release_memory()
    trainer = Trainer(model, job.settings, hardware, job.captions.recipe.seed)
    events.note(f"{checkpoint.family}, {model.schedule['prediction_type']}, on {hardware.describe()}.")
    if not state:
        trainer.adapter.begin()
        trainer.average.update(0)
    return trainer, cache, load_state(trainer, state)["caption_bytes"] if state else 0


def tuned_steps(job: Job, trainer: Trainer, cache: LatentCache, done: int, events: EventWriter) -> Iterator[Step]:
    coming = steps(job, cache, done, trainer, encode=not job.settings.train_text_encoder)
    if not (first := next(coming, None)):
        return coming
    for note in tune(trainer, job, first.batches[0], done):
        events.note(note)
    return chain([first], coming)
