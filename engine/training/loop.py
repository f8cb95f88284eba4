"""The training loop."""

from pathlib import Path

from ..errors import TagloomError
from ..files import publishing
from ..models.family import Model, open_model
from ..runs.events import EventWriter
from ..runs.run import Job, Run
from .batches import batches
from .hardware import Hardware, choose_hardware
from .journal import Journal
from .latents import LatentCache
from .memory import needs_checkpointing
from .metadata import describe_training
from .state import load_state, prune_states, save_state
from .step import Trainer
from .stop import Stop

_STATE_EVERY = 250


def train(run: Run, events: EventWriter, stop: Stop) -> None:
    """Train from the run's latest state until its end or a stop."""
    job, state = run.job(), run.latest_state()
    settings, hardware = job.settings, choose_hardware(job.settings)
    if not Path(job.checkpoint.path).exists() or job.checkpoint.digest() != job.checkpoint_digest:
        raise TagloomError(f"{job.checkpoint.path}: the base model changed or is gone. Put it back, then resume.")
    model = open_model(job.checkpoint, settings)
    cache = LatentCache(job, model)
    for done, total in cache.fill(hardware.device):
        events.count("Encoding images", done, total)

    trainer = _load(job, model, hardware, events)
    step, details = (state.step, load_state(trainer, state)) if state else (0, {})
    stop.wait_for_saves()
    journal = Journal(run, job, events, hardware, step, details["caption_bytes"] if run.states() else 0)

    for prepared in batches(job, cache, step, hardware.device):
        step += 1
        journal.record(prepared, trainer.step(prepared.batch.to(hardware.device), step))
        last, stopping = step == job.last_step, stop.wanted
        if last or stopping or step % (settings.save_every or _STATE_EVERY) == 0:
            journal.flush()
            save_state(trainer, run.state_at(step), {"caption_bytes": journal.logged})
            prune_states(run, settings.keep_states)
            if not last and (stopping or settings.save_every):
                _export(run, job, trainer, step, run.save_at(step))
        if stopping and not last:
            return
    _export(run, job, trainer, step, run.result)


def _load(job: Job, model: Model, hardware: Hardware, events: EventWriter) -> Trainer:
    events.count("Loading the model")
    hardware.release_memory()
    trainer = Trainer(model, job.settings, hardware, job.captions.recipe.seed)
    if checkpointing := needs_checkpointing(job, trainer):
        model.denoiser.enable_gradient_checkpointing()
    saving = " with gradient checkpointing" * checkpointing
    events.write(
        "note", text=f"{job.checkpoint.family}, {model.schedule['prediction_type']}, on {hardware.describe()}{saving}."
    )
    return trainer


def _export(run: Run, job: Job, trainer: Trainer, step: int, path: Path) -> None:
    with publishing(path) as scratch:
        trainer.adapter.export(scratch, describe_training(path.stem, job, trainer, step))
