"""Replaying passes as CUDA graphs, which saves launching thousands of kernels. Each must first equal the eager pass."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...runs.job import Job
from ..batch import Batch, Shape, part_sizes
from ..machine.hardware import Hardware
from ..machine.team import Team
from ..optimizers.updaters import Updater
from .probe import sample_of, seconds_of

Outcome = dict[str, Tensor]
# Attention's backward pass adds in no fixed order, and Adam's first steps turn that noise into whole steps.
# A broken graph, by contrast, is wholly wrong.
_TOLERANCES = {"loss": 0.02, "weights": 0.5}
_TOLERANCE = 0.15
_MOST_GRAPHS = 64
_BATCHES_AHEAD = 5000


class Recorder(Protocol):
    def session(self) -> AbstractContextManager[Any]:
        """Wraps the eager passes and the recordings."""

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Something that does `work` again, on the same memory."""


class CudaRecorder:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    @contextmanager
    def session(self) -> Iterator[None]:
        self._pool = torch.cuda.graph_pool_handle()  # one whose graphs are gone cannot be used again
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):  # libraries set up their workspaces for each stream
                yield
        finally:
            torch.cuda.synchronize()

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # thread_local: the thread that prepares batches may pin memory meanwhile.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            self._end(graph)

        def replay() -> Tensor:
            graph.replay()
            return result.clone()  # the graphs share their memory, so the next one may overwrite it

        return replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # A broken capture can leave the allocator believing that it goes on, and empty_cache then fails.
            for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
                with suppress(AttributeError, RuntimeError, TypeError):
                    getattr(torch._C, name)(torch.cuda.current_device(), self._pool)
            raise


class GraphFailure(Exception):
    pass


class _Replay:
    def __init__(self, run_pass: Callable[[Batch], Tensor], inputs: Batch, recorder: Recorder) -> None:
        self._inputs = inputs
        self._replay = recorder.record(lambda: run_pass(inputs))

    def __call__(self, batch: Batch) -> Tensor:
        for own, tensor in zip(self._inputs.tensors(), batch.tensors(), strict=True):
            own.copy_(tensor, non_blocking=True)
        return self._replay()


class Graphs:
    """One for each shape, all in the same memory. They can give that up, and are recorded again when next needed."""

    def __init__(
        self,
        run_pass: Callable[[Batch], Tensor],
        like: Batch,
        shapes: Iterable[Shape],
        hardware: Hardware,
        recorder: Recorder,
    ) -> None:
        self.shapes = sorted(shapes, key=math.prod, reverse=True)  # the largest sizes the shared memory
        self._run_pass = run_pass
        self._like = like
        self._hardware = hardware
        self._recorder = recorder
        self._replays: dict[Shape, _Replay] = {}

    def prove(self, leaves: list[nn.Parameter], updater: Updater, number: int) -> float:
        """Try each as step `number`, and return how many times as fast the largest is. No weight or moment changes."""
        largest = self._like.stand_in(self.shapes[0])
        with self._recorder.session():
            state = _State(leaves, updater)
            try:
                # All the eager passes come first: beside the graphs' memory they would need as much again.
                expected = [state.outcome(self._run_pass, self._like.stand_in(shape), number) for shape in self.shapes]
                eager_seconds = seconds_of(partial(self._run_pass, largest), self._hardware)
                updater.begin(0)  # recorded on zeros and at a rate of 0: if either is baked in, the comparison fails
                self._record()
                for shape, eager in zip(self.shapes, expected, strict=True):
                    replayed = state.outcome(self._replays[shape], self._like.stand_in(shape), number)
                    if kind := _difference(eager, replayed):
                        raise GraphFailure(f"a replay gave other {kind} than the plain step")
                return eager_seconds / seconds_of(partial(self.run, largest), self._hardware)
            finally:
                state.restore()

    def run(self, batch: Batch) -> Tensor:
        if not self._replays:
            with self._recorder.session():
                self._record()
        return self._replays[batch.shape](batch)

    def release(self) -> None:
        self._replays = {}
        self._hardware.release_memory()

    def _record(self) -> None:
        for shape in self.shapes:
            zeros = self._like.stand_in(shape).map(partial(torch.zeros_like, device=self._hardware.device))
            self._replays[shape] = _Replay(self._run_pass, zeros, self._recorder)


def pass_shapes(job: Job, latent_step: int, team: Team, images_at_once: int, done: int) -> list[Shape]:
    """The commonest among the coming passes. Any other runs eagerly."""
    size = job.settings.accumulation
    shapes: Counter[Shape] = Counter()
    for picks in islice(job.plan.batches(done * size), min((job.last_step - done) * size, _BATCHES_AHEAD)):
        framing = job.plan.framings_of(picks)[0]
        for places in team.shares(len(picks.rows), job.settings.batch_size):
            for images in part_sizes(max(len(places), 1), images_at_once):
                shapes[images, framing.height // latent_step, framing.width // latent_step] += 1
    return [shape for shape, _ in shapes.most_common(_MOST_GRAPHS)]


class _State:
    """All that a pass changes, and a copy of it off the card."""

    def __init__(self, leaves: list[nn.Parameter], updater: Updater) -> None:
        self._leaves = leaves
        self._updater = updater
        self._kept = {id(t): t.to("cpu", copy=True) for tensors in self._tensors().values() for t in tensors}

    def _tensors(self) -> dict[str, list[Tensor]]:
        leaves = self._leaves
        tensors: dict[str, list[Any]] = {"weights": list(leaves), "gradients": [leaf.grad for leaf in leaves]}
        for optimizer, parameter in self._updater.owners.values() if self._updater.replayable else ():
            for kind, tensor in optimizer.state[parameter].items():
                tensors.setdefault(kind, []).append(tensor)
        return tensors

    @torch.no_grad()
    def restore(self) -> None:
        for tensor in (tensor for tensors in self._tensors().values() for tensor in tensors):
            # AdamW makes its moments in the first step, and they start as zeros.
            if id(tensor) in self._kept:
                tensor.copy_(self._kept[id(tensor)])
            else:
                tensor.zero_()

    def outcome(self, run_pass: Callable[[Batch], Tensor], batch: Batch, number: int) -> Outcome:
        """The loss, and a sample of the change in each kind of tensor."""
        self.restore()
        before = self._sample()
        self._updater.begin(number)
        loss = run_pass(batch).cpu()
        return {"loss": loss} | {kind: values - before.get(kind, 0) for kind, values in self._sample().items()}

    @torch.no_grad()
    def _sample(self) -> Outcome:
        wholes = ((kind, torch.cat([t.flatten() for t in tensors])) for kind, tensors in self._tensors().items())
        return {kind: sample_of(whole).cpu() for kind, whole in wholes}


def _difference(eager: Outcome, replayed: Outcome) -> str | None:
    for kind in eager:
        first, second = (outcome[kind].double().nan_to_num(0, 0, 0) for outcome in (eager, replayed))  # fp16 overflows
        if (first - second).norm() > _TOLERANCES.get(kind, _TOLERANCE) * first.norm():
            return kind
    return None
