"""What training reports as it goes: progress, losses, samples and the captions it used."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...jobs.events import EventWriter
from ...runs.job import TrainingJob
from ...runs.run import Run
from ..data.batches import StepBatches
from ..machine.hardware import Hardware
from .state import diverged

_LOG_EVERY = 10  # steps between the only times that the host waits for a GPU


class Journal:
    def __init__(
        self, run: Run, job: TrainingJob, events: EventWriter, hardware: Hardware, step: int, logged: int
    ) -> None:
        """`logged` is how many bytes of captions belong to the first `step` steps."""
        self._run = run
        self._job = job
        self._events = events
        self._step = step
        self._interval = 1 if hardware.device.type == "cpu" else _LOG_EVERY
        # Under fp16 a step that overflows is skipped, and training goes on.
        self._patience = 20 if hardware.precision == "fp16" else 0
        self._overflows = 0
        self._losses: list[torch.Tensor] = []
        self._clock = time.perf_counter()
        self._pace: float | None = None
        self._logged = logged
        self._leads = hardware.team.leads
        if job.settings.log_captions and self._leads:
            with run.caption_log.open("ab") as file:
                file.truncate(min(logged, file.tell()))
        self._board: Any = None
        if job.settings.tensorboard and self._leads:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(run.folder / "tensorboard"), purge_step=step + 1)
        self.note = events.note
        self._show("Training")

    def record(self, step: StepBatches, loss: torch.Tensor) -> None:
        self._step += 1
        self._losses.append(loss)
        if step.caption_lines and self._leads:
            with self._run.caption_log.open("ab") as file:
                self._logged += file.write(step.caption_lines.encode("utf-8", "backslashreplace"))
        if len(self._losses) == self._interval:
            self._flush()
        self._events.count("Training", self._step, self._job.last_step, epoch=step.epoch, seconds_per_step=self._pace)

    def settle(self) -> int:
        """Put all that is known on the disk, before a state. Returns the bytes of captions that belong to it."""
        self._flush()
        if self._logged and self._leads:
            with self._run.caption_log.open("ab") as file:
                os.fsync(file.fileno())
        return self._logged

    @contextmanager
    def aside(self, phase: str) -> Iterator[None]:
        """For work between steps, which does not count towards their pace."""
        self._flush()
        self._show(f"{phase} at step")
        yield
        self._clock = time.perf_counter()
        self._show("Training")

    def validated(self, loss: float) -> None:
        if not math.isfinite(loss):
            return
        self._events.write("validation", step=self._step, loss=loss)
        if self._board:
            self._board.add_scalar("loss/validation", loss, self._step)

    def sampled(self, number: int, image: Image.Image) -> None:
        self._events.write("sample", step=self._step, number=number)
        if self._board:
            self._board.add_image(f"samples/{number + 1}", np.array(image), self._step, dataformats="HWC")

    def close(self) -> None:
        if self._board:
            self._board.close()

    def count(self, phase: str, done: int, total: int) -> None:
        """Within work between steps. None is left out, since the next may be minutes away."""
        self._events.write("progress", phase=phase, done=done, total=total)

    def _show(self, phase: str) -> None:
        self.count(phase, self._step, self._job.last_step)

    def _flush(self) -> None:
        if not self._losses:
            return
        values = [value if math.isfinite(value) else None for value in torch.stack(self._losses).tolist()]
        self._losses.clear()
        now = time.perf_counter()
        seconds = now - self._clock
        self._clock = now
        pace = seconds / len(values)
        if self._pace is None:
            self._pace = pace
        else:
            self._pace = 0.7 * self._pace + 0.3 * pace
        self._events.write("losses", first_step=self._step - len(values) + 1, values=values, seconds=round(seconds, 4))
        for step, value in enumerate(values, self._step - len(values) + 1):
            if self._board and value is not None:
                self._board.add_scalar("loss/training", value, step)
            self._overflows = self._overflows + 1 if value is None else 0
            if self._overflows > self._patience:
                raise diverged(self._step)
