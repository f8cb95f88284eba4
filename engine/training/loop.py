"""The training loop."""

from contextlib import closing
from itertools import chain

from ..jobs.events import EventWriter
from ..jobs.stop import Stop
from ..runs.run import Run
from .data.batches import steps
from .outputs.journal import Journal
from .outputs.outputs import Outputs
from .speeding_up import speed_up
from .starting import load


def train(run: Run, events: EventWriter, stop: Stop) -> None:
    """Train from the run's latest state until its end or a stop."""
    job = run.job()
    state = run.latest_state()
    trainer, cache, stepper, logged = load(job, state, events)
    predictor = trainer.predictor
    done = state.step if state else 0
    coming = steps(job, cache, done, predictor, not job.settings.train_text_encoder, stepper)
    if not run.states():  # the captions up to its state are in another run's log
        logged = 0
    with closing(Journal(run, job, events, predictor.hardware, done, logged)) as journal:
        outputs = Outputs(run, job, predictor, trainer.learner, cache, journal, stop, stepper)
        outputs.check_space(done)
        outputs.complete(done)
        if first := next(coming, None):
            coming = chain([first], coming)
            with journal.aside("Tuning"):
                for note in speed_up(job, stepper, first.batches[0], done, journal.count):
                    events.note(note)
        stop.wait_for_saves()
        for number, step in enumerate(coming, done + 1):
            journal.record(step, stepper.step(step.batches, number))
            if outputs.after(number):
                return
