"""Following a run in Train Step, and what the node shows of it."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

from comfy import model_management
from comfy_execution.graph import ExecutionBlocker

from ..engine.dataset.images.loading import load_pixels
from ..engine.errors import TagloomError
from ..engine.runs.account import Account, prompt_of
from ..engine.runs.charts import HEIGHT, WIDTH, loss_chart
from ..engine.runs.run import Run
from ..engine.runs.worker import Worker
from .display import Meter, View, free_gpu, served
from .images import to_tensor


def follow_training(run: Run, meter: Meter) -> None:
    free_gpu()
    *earlier, _ = Account.read(run).chain()
    try:
        with Worker(run) as worker:
            for progress in worker.follow():
                course = partial(course_view, Account(run, progress), math.inf, earlier)
                meter.show(progress.done, progress.total, progress.describe(), course)
        if not run.has_result():
            raise model_management.InterruptProcessingException
    except BaseException:  # a cancel is no Exception in newer hosts
        with suppress(TagloomError, OSError):  # its folder may be gone
            account = Account.read(run)
            meter.send({"text": _way_on(account), "ended": True} | course_view(account, account.saved_step))
        raise


def _way_on(account: Account) -> str:
    if not account.saved_step:
        return "It stopped before anything was saved. Run starts it again."
    return f"Stopped. Step {account.saved_step} of {account.last_step} is saved, and Run goes on from there."


def course_view(account: Account, last_step: float, earlier: list[Account] | None = None) -> View:
    """The loss curve and the newest samples, up to that step."""
    accounts = account.chain() if earlier is None else [*earlier, account]
    step, paths = account.newest_samples(last_step)
    pictures = [served(path, f"Step {step}: {prompt_of(path)}") for path in paths]
    return {"chart": loss_chart(accounts, last_step)._asdict() | {"size": (WIDTH, HEIGHT)}, "pictures": pictures}


def output_pictures(account: Account, last_step: int, most: int) -> tuple[Any, Any]:
    """The loss chart and the samples. Without samples, the nodes that take them do not run."""
    paths = [path for step, own in account.samples().items() if step <= last_step for path in own][-most:]
    if paths:
        samples = to_tensor(load_pixels(str(path)) for path in paths)
    else:
        samples = ExecutionBlocker(None)
    return to_tensor([loss_chart(account.chain(), last_step).picture()]), samples
