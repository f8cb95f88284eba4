"""What training reports as it goes: progress, losses and the captions it used."""

import math
import time

import torch

from ..runs.events import EventWriter
from ..runs.run import Job, Run
from .batches import Prepared
from .hardware import Hardware
from .state import diverged

_LOG_EVERY = 10  # steps between the only times that the host waits for a GPU


class Journal:
    def __init__(self, run: Run, job: Job, events: EventWriter, hardware: Hardware, step: int, logged: int) -> None:
        """`logged` is how many bytes of captions belong to the first `step` steps."""
        self._run, self._job, self._events, self._step = run, job, events, step
        self._interval = 1 if hardware.device.type == "cpu" else _LOG_EVERY
        # Under fp16 a step that overflows is skipped, and training goes on.
        self._patience, self._overflows = (20 if hardware.precision == "fp16" else 0), 0
        self._losses: list[torch.Tensor] = []
        self._clock = time.perf_counter()
        self._pace: float | None = None
        self.logged = logged
        if job.settings.log_captions:
            with run.caption_log.open("ab") as file:
                file.truncate(min(logged, file.tell()))
        events.write("progress", phase="Training", done=step, total=job.last_step)

    def record(self, prepared: Prepared, loss: torch.Tensor) -> None:
        self._step += 1
        self._losses.append(loss)
        if prepared.caption_lines:
            with self._run.caption_log.open("ab") as file:
                self.logged += file.write(prepared.caption_lines.encode("utf-8", "backslashreplace"))
        if len(self._losses) == self._interval:
            self.flush()
        self._events.count(
            "Training", self._step, self._job.last_step, epoch=prepared.epoch, seconds_per_step=self._pace
        )

    def flush(self) -> None:
        if not self._losses:
            return
        values = [value if math.isfinite(value) else None for value in torch.stack(self._losses).tolist()]
        self._losses.clear()
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        pace = seconds / len(values)
        self._pace = pace if self._pace is None else 0.7 * self._pace + 0.3 * pace
        self._events.write("losses", first_step=self._step - len(values) + 1, values=values, seconds=round(seconds, 4))
        for value in values:
            self._overflows = self._overflows + 1 if value is None else 0
            if self._overflows > self._patience:
                raise diverged(self._step)
