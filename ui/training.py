"""The tab's one training job. It lives in the server, so every page that is open shows the same one."""

import threading
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..engine.dataset.caption_set import CaptionSet
from ..engine.errors import TagloomError
from ..engine.files import safe_name
from ..engine.runs.delivery import deliver
from ..engine.runs.events import Progress
from ..engine.runs.run import Run
from ..engine.runs.setup import create_named_run, plan_job
from ..engine.runs.worker import Worker
from ..engine.settings import TrainSettings
from .host import Host


class _Cancelled(Exception):
    pass


class Training:
    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.outcome = self.report = ""
        self.run: Run | None = None
        self._busy, self._stopping = threading.Lock(), threading.Event()

    def start(self, host: Host, values: Mapping[str, Any] | None) -> bool:
        """Without `values` it resumes the last run. False if a job is running already."""
        if not self._busy.acquire(blocking=False):
            return False
        self._stopping.clear()
        self.progress, self.outcome = Progress(), ""
        threading.Thread(target=self._work, args=(host, values), daemon=True).start()
        return True

    def stop(self) -> None:
        self._stopping.set()

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set() and self._busy.locked()

    def _work(self, host: Host, values: Mapping[str, Any] | None) -> None:
        try:
            if values is not None:
                self.report = ""
                self.run = self._create(host, values)
            if not self.run:
                raise TagloomError("There is no run to resume yet. Press Train.")
            self._train(host, self.run)
        except _Cancelled:
            self.progress = Progress("stopped")
        except Exception as error:  # in a thread it would otherwise go unseen
            if not isinstance(error, TagloomError):
                traceback.print_exc()
            self.progress = Progress("failed", message=str(error))
        finally:
            self._busy.release()

    def _create(self, host: Host, values: Mapping[str, Any]) -> Run:
        name, settings = safe_name(values.get("name", "")), TrainSettings.pick(values)
        captions = CaptionSet.from_settings(values, host.read_dataset)
        settings = replace(settings, model=settings.model and host.checkpoint_path(settings.model))
        job = plan_job(captions, settings, counter=self._count)
        self.report = "\n".join(job.check.describe(most=3))
        return create_named_run(host.runs, name, job)

    def _count(self, done: int, total: int) -> None:
        self.progress = Progress(phase="Checking images", done=done, total=total)
        if self._stopping.is_set():
            raise _Cancelled

    def _train(self, host: Host, run: Run) -> None:
        self.progress = Progress(phase="Waiting for the GPU")
        with host.lending_gpu(), Worker(run) as worker:
            for self.progress in worker.follow():
                if self._stopping.is_set():
                    worker.stop()
        if not run.result.exists():
            self.outcome = f"Press Resume to go on. The run is kept in {run.folder}"
        elif folder := host.models_folder(run.header()["settings"]["mode"]):
            self.outcome = f"Saved as {deliver(run.result, folder, run.folder.name)}. Refresh the list to use it."
        else:
            self.outcome = f"Saved as {run.result}"
