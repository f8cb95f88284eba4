"""Proving that replayed passes do what eager ones do. No weight or moment changes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...jobs.events import Watcher
from ..batch import Shape
from ..machine.hardware import Hardware
from ..optimizers.updaters import Updater
from ..step import Trainer
from .graphs import Graphs
from .probe import sample_of
from .record import Trial
from .timing import seconds_of

Outcome = dict[str, Tensor]
# Attention's backward pass adds in no fixed order, and Adam's first steps turn that noise into whole steps.
# A broken graph, by contrast, is wholly wrong.
_TOLERANCES = {"loss": 0.02, "weights": 0.5}
_TOLERANCE = 0.15
_MOST_SAMPLED = 15  # tensors of a kind


def prove(graphs: Graphs, trainer: Trainer, number: int, count: Watcher) -> Trial:
    """Try each shape as step `number`. The times are those of the largest."""
    shapes = graphs.shapes
    hardware = trainer.predictor.hardware
    state = _State(trainer.adapter.leaves, trainer.updater)

    def outcome(shape: Shape) -> Outcome:
        batch = graphs.like.stand_in(shape)
        state.restore()
        before = state.sample()
        trainer.updater.begin(number)
        loss = graphs.run(batch).cpu()
        return {"loss": loss} | {kind: values - before.get(kind, 0) for kind, values in state.sample().items()}

    try:
        # All the eager passes come first: beside the graphs' memory they would need as much again.
        expected = []
        for done, shape in enumerate(shapes):
            count("Tuning CUDA graphs", done, 2 * len(shapes))
            expected.append(outcome(shape))
        largest = graphs.like.stand_in(shapes[0])
        eager_seconds = _best_seconds(partial(graphs.run_eagerly, largest), hardware)
        for done, (shape, eager) in enumerate(zip(shapes, expected, strict=True), len(shapes)):
            count("Tuning CUDA graphs", done, 2 * len(shapes))
            trainer.updater.begin(0)  # recorded on zeros and at a rate of 0: if either is baked in, they differ
            graphs.record(shape)
            if kind := _difference(eager, outcome(shape)):
                return Trial(failure=f"a replay gave other {kind} than the plain step")
        seconds = _best_seconds(partial(graphs.run, largest), hardware)
        return Trial(gain=eager_seconds / seconds, seconds=seconds)
    finally:
        state.restore()


def _best_seconds(work: partial[Tensor], hardware: Hardware) -> float:
    """Eager passes and replays cannot take turns, since the card has memory for only one of them."""
    return min(seconds_of(work, hardware) for _ in range(2))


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

    @torch.no_grad()
    def sample(self) -> Outcome:
        """Of each kind of tensor. They are joined off the card, whose memory the graphs hold."""
        samples = {}
        for kind, tensors in self._tensors().items():
            chosen = tensors[:: len(tensors) // _MOST_SAMPLED | 1]  # odd, so as to reach both factors
            samples[kind] = torch.cat([sample_of(tensor).cpu() for tensor in chosen])
        return samples


def _difference(eager: Outcome, replayed: Outcome) -> str | None:
    for kind in eager:
        first, second = (outcome[kind].double().nan_to_num(0, 0, 0) for outcome in (eager, replayed))  # fp16 overflows
        if (first - second).norm() > _TOLERANCES.get(kind, _TOLERANCE) * first.norm():
            return kind
    return None
