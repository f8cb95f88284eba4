"""What a run leaves at certain steps: states, saves, validation losses, samples and the result.

All processes take the same way through this, since sharded weights need each of them. The leader writes.
"""

import shutil
from pathlib import Path

from PIL.Image import Image
from PIL.PngImagePlugin import PngInfo

from ...errors import TagloomError
from ...files import FileInUse, publishing, remove_patiently
from ...jobs.failures import is_out_of_memory
from ...jobs.stop import Stop
from ...runs.account import Account
from ...runs.job import TrainingJob
from ...runs.run import Run
from ...runs.timetable import Timetable
from ..arithmetic import arithmetic_details
from ..data.latents import LatentCache
from ..optimizers.learner import Learner
from ..predictor import Predictor
from ..stepper import Stepper
from .journal import Journal
from .metadata import describe_training
from .samples import draw_samples
from .state import prune_states, save_state, state_bytes
from .validation import validation_loss

_SAVES_AHEAD = 20  # a far end is often meant as "until I stop it"


class Outputs:
    def __init__(
        self,
        run: Run,
        job: TrainingJob,
        predictor: Predictor,
        learner: Learner,
        cache: LatentCache,
        journal: Journal,
        stop: Stop,
        stepper: Stepper,
    ) -> None:
        self._run = run
        self._job = job
        self._timetable = Timetable(job.settings, job.plan, job.first_step, job.last_step)
        self._predictor = predictor
        self._learner = learner
        self._cache = cache
        self._journal = journal
        self._stepper = stepper
        self._team = learner.team
        self._stopping = lambda: self._team.any(stop.wanted)
        self._drawn = Account.read(run).progress.samples

    def check_space(self, step: int) -> None:
        settings = self._job.settings
        run = self._run
        states = 0
        if step < self._job.last_step:  # a new state is whole before an old one goes
            states = min(self._timetable.states_after(step), max(settings.keep_states + 1 - len(run.states()), 1))
        models = min(self._timetable.models_after(step), _SAVES_AHEAD)
        needed = states * state_bytes(self._learner) + models * self._predictor.adapter.export_bytes()
        if needed > (free := shutil.disk_usage(run.folder).free):
            cause = f"this run needs {_size(needed)}, and its disk has {_size(free)} free"
            raise TagloomError(cause, "Make room and resume, or keep fewer states and saves.", run.folder)

    def after(self, step: int) -> bool:
        """Returns whether to stop here."""
        if self._timetable.has_state(step):
            self._save_state(step)
        self.complete(step)
        if stopping := self._stopping() and step < self._job.last_step:
            self._save_state(step)
            self._export(step)
        return stopping

    def complete(self, step: int) -> None:
        """Make what is due at this step and missing. A kill may have come between a state and these."""
        run = self._run
        journal = self._journal
        if self._timetable.has_save(step):
            self._export(step)
        if self._job.held_out and self._timetable.has_state(step):
            with journal.aside("Validating"), self._learner.saved_weights():
                loss = validation_loss(self._predictor, self._job, self._cache, self._stopping, self._stepper)
                if loss is not None:
                    journal.validated(loss)
        if self._timetable.has_samples(step):
            self._sample(step)
        if step == self._job.last_step and not self._team.any(run.has_result()):
            self._write_result(step)

    def _save_state(self, step: int) -> None:
        if not self._team.any((state := self._run.state_at(step)).folder.exists()):
            arithmetic = arithmetic_details(self._stepper.placement)
            save_state(self._learner, state, arithmetic | {"caption_bytes": self._journal.settle()})
            if self._team.leads:
                prune_states(self._run, self._job.settings.keep_states)

    def _export(self, step: int) -> None:
        if not self._team.any(step in self._run.saves()):
            self._write_model(step, self._run.save_at(step))

    def _write_result(self, step: int) -> None:
        path = self._run.result
        spare = self._run.spare_result(step)
        self._write_model(step, path, spare)
        if not self._team.leads:
            return
        remove_patiently(self._run.extension_mark)
        if spare.exists():
            self._journal.note(
                f"{path.name} is in use or write-protected, so it is still the earlier result. "
                f"The new one is beside it: {spare.name}"
            )

    def _write_model(self, step: int, path: Path, spare: Path | None = None) -> None:
        with self._learner.saved_weights():
            write = self._predictor.adapter.exporter()
            if self._team.leads:
                with publishing(path, spare) as scratch:
                    write(scratch, describe_training(path.stem, self._job, self._predictor, step))

    def _sample(self, step: int) -> None:
        prompts = self._job.sample_prompts
        paths = [self._run.sample_at(step, number) for number in range(len(prompts))]
        if self._stopping() or self._team.any({(step, number) for number in range(len(paths))} <= self._drawn):
            return
        self._stepper.make_room()
        with self._journal.aside("Drawing samples"), self._learner.saved_weights():
            try:
                for number, image in enumerate(
                    draw_samples(self._predictor, prompts, self._job.captions, self._stopping)
                ):
                    if not self._team.leads:
                        break
                    self._write_sample(paths[number], number, image)
            except RuntimeError as error:  # a picture is not worth a run
                if not is_out_of_memory(error) or self._team.size > 1:  # the others would wait for it
                    raise
                self._journal.note(f"The samples of step {step} did not fit the card. Training goes on.")
        self._predictor.hardware.release_memory()

    def _write_sample(self, path: Path, number: int, image: Image) -> None:
        details = PngInfo()
        if not self._job.samples_a_file_name:
            details.add_text("Description", self._job.sample_prompts[number].text)
        try:
            with publishing(path) as scratch:
                image.save(scratch, "PNG", pnginfo=details)
        except FileInUse:
            self._journal.note(f"{path.name} is in use or write-protected, so it is still the earlier sample.")
        else:
            self._journal.sampled(number, image)


def _size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB"
