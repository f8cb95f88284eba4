"""Starting the job that trains a run."""

import os

from ..errors import TagloomError
from ..files import remove_patiently
from ..jobs.processes import own_command
from ..jobs.running import JobProcess
from .run import Run

LOCK_PATIENCE = 10  # seconds: a worker whose starter has just died may still be saving


class Worker(JobProcess):
    """As a context manager it never outlives its block: leaving early stops it, with its state saved."""

    def __init__(self, run: Run, processes: int | None = None) -> None:
        """`processes` share the batches that the run was planned with. Default: as many as it was planned for."""
        self.run = run
        processes = processes or run.settings().processes
        if processes > max(os.cpu_count() or 1, 8):
            raise TagloomError(f"{processes} processes are more than this machine can run. Set one for each card.")
        if processes > 1 and run.settings().fused_backward:
            raise TagloomError("This run uses fused_backward, which needs one process. Leave processes out.")
        with run.lock(LOCK_PATIENCE):
            remove_patiently(run.stop_request)
        if processes > 1:
            command = own_command("launcher", run.folder, os.getpid(), processes)
        else:
            command = own_command("worker", run.folder, os.getpid())
        super().__init__(run, command)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
            self.wait()
        finally:
            self.kill()

    def _cause_of_death(self) -> str:
        return f"{super()._cause_of_death()} See {self.run.log}. The run can be resumed."
