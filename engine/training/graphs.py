"""Replaying passes as CUDA graphs, which saves launching thousands of kernels. Each must first equal the eager pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from .batch import Batch, Shape
from .step import Trainer

Outcome = dict[str, Tensor]
_SAMPLED = 1 << 18
# Attention's backward pass adds in no fixed order, and Adam's first steps turn that noise into whole steps.
# A broken graph, by contrast, is wholly wrong.
_TOLERANCES, _TOLERANCE = {"loss": 0.02, "weights": 0.5}, 0.15


class Recorder(Protocol):
    def session(self) -> AbstractContextManager[Any]:
        """Wraps the eager passes and the recordings."""

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Something that does `work` again, on the same memory."""


class CudaRecorder:
    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    @contextmanager
    def session(self) -> Iterator[None]:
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


class _Replay:
    def __init__(self, trainer: Trainer, like: Batch, recorder: Recorder) -> None:
        # Recorded on zeros and at a rate of 0: if either is baked in, the comparison fails.
        self._inputs = like.map(lambda tensor: torch.zeros_like(tensor, device=trainer.hardware.device))
        trainer.updater.begin(0)
        self._replay = recorder.record(lambda: trainer.run_pass(self._inputs))

    def __call__(self, batch: Batch) -> Tensor:
        for own, tensor in zip(self._inputs.tensors(), batch.tensors(), strict=True):
            own.copy_(tensor, non_blocking=True)
        return self._replay()


def adopt_graphs(trainer: Trainer, like: Batch, shapes: list[Shape], number: int, recorder: Recorder) -> str | None:
    """Give the trainer a replay for each shape, or none and the reason. Either way its state is as it was."""
    shapes = sorted(shapes, key=lambda shape: -shape[0] * shape[1] * shape[2])  # the largest sizes the shared memory
    with recorder.session():
        state = _State(trainer)
        try:
            # All the eager passes come first: beside the graphs' memory they would need as much again.
            expected = [state.outcome(trainer.run_pass, like.stand_in(shape), number) for shape in shapes]
            replays: dict[Shape, Callable[[Batch], Tensor]] = {}
            for shape, eager in zip(shapes, expected, strict=True):
                replays[shape] = _Replay(trainer, batch := like.stand_in(shape), recorder)
                if kind := _difference(eager, state.outcome(replays[shape], batch, number)):
                    return f"a replay gave other {kind} than the plain step"
            trainer.replays = replays
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0]
        finally:
            state.restore()
    return None


class _State:
    """All that a pass changes, and a copy of it off the card."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._kept = {id(t): t.to("cpu", copy=True) for tensors in self._tensors().values() for t in tensors}

    def _tensors(self) -> dict[str, list[Tensor]]:
        leaves = self._trainer.adapter.leaves
        tensors: dict[str, list[Any]] = {"weights": list(leaves), "gradients": [leaf.grad for leaf in leaves]}
        for optimizer, parameter in self._trainer.updater.owners.values() if self._trainer.updater.replayable else ():
            for kind, tensor in optimizer.state[parameter].items():
                tensors.setdefault(kind, []).append(tensor)
        return tensors

    @torch.no_grad()
    def restore(self) -> None:
        for tensor in (tensor for tensors in self._tensors().values() for tensor in tensors):
            # AdamW makes its moments in the first step, and they start as zeros.
            tensor.copy_(self._kept[id(tensor)]) if id(tensor) in self._kept else tensor.zero_()

    def outcome(self, run_pass: Callable[[Batch], Tensor], batch: Batch, number: int) -> Outcome:
        """The loss, and a sample of the change in each kind of tensor."""
        self.restore()
        before = self._sample()
        self._trainer.updater.begin(number)
        loss = run_pass(batch).cpu()
        return {"loss": loss} | {kind: values - before.get(kind, 0) for kind, values in self._sample().items()}

    @torch.no_grad()
    def _sample(self) -> Outcome:
        wholes = ((kind, torch.cat([t.flatten() for t in tensors])) for kind, tensors in self._tensors().items())
        return {kind: whole[:: len(whole) // _SAMPLED | 1].to("cpu", copy=True) for kind, whole in wholes}


def _difference(eager: Outcome, replayed: Outcome) -> str | None:
    for kind in eager:
        first, second = (outcome[kind].double().nan_to_num(0, 0, 0) for outcome in (eager, replayed))  # fp16 overflows
        if (first - second).norm() > _TOLERANCES.get(kind, _TOLERANCE) * first.norm():
            return kind
    return None
