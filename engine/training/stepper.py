"""Steps in the fastest way that works. When a way fails or the card runs out, the step is tried again in another."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from torch import Tensor

from ..errors import TagloomError
from .batch import Batch, Shape
from .machine.failures import first_line, is_out_of_memory
from .placement.blocks import Blocks
from .placement.placement import Placement
from .placement.plan import Planned, tighter
from .step import Trainer
from .tuning.graphs import Graphs, Recorder
from .tuning.record import Trial
from .tuning.trials import LEAST_GAIN

T = TypeVar("T")
_ROOM_BETWEEN_STEPS = 2 << 30  # for text, samples and validation. With less to spare, the graphs make way


class Stepper:
    def __init__(self, trainer: Trainer, blocks: Blocks, planned: Planned, note: Callable[[str], None]) -> None:
        self.placement = planned.placement
        self.trainer = trainer
        self.blocks = blocks
        self._footprint = planned.footprint
        self._note = note
        self._settings = trainer.predictor.settings
        self._hardware = trainer.predictor.hardware
        self._graphs: Graphs | None = None
        self._is_confined = self._footprint is not None
        self._hardware.confine(self._is_confined)

    @property
    def is_tight(self) -> bool:
        return self.placement.graphs and self.placement.spare_bytes < _ROOM_BETWEEN_STEPS

    def make_room(self) -> None:
        """Before any work on the card between steps."""
        if self._graphs and self.is_tight:
            self._graphs.release()

    def step(self, batches: Sequence[Batch], number: int) -> Tensor:
        self.trainer.updater.begin(number)
        losses = self.persevering(lambda: [self._pass(part) for batch in batches for part in self._parts(batch)])
        return self.trainer.finish(losses, number, updated=self._updates_in_pass)

    def follow(self, placement: Placement) -> None:
        self._graphs = None
        self.placement = placement
        self.blocks.follow(placement)
        self._hardware.release_memory()

    def replay(self, like: Batch, shapes: Iterable[Shape], number: int, recorder: Recorder) -> Trial:
        """From here on, passes of those shapes are CUDA graphs, if these are right and no slower."""
        trainer = self.trainer
        graphs = Graphs(
            partial(trainer.run_pass, updates=self._can_update_in_pass), like, shapes, self._hardware, recorder
        )
        try:
            trial = Trial(graphs.prove(trainer.adapter.leaves, trainer.updater, number))
        except Exception as error:  # a capture may raise anything
            trial = Trial(failure=first_line(error))
        if trial.gain < 1 / LEAST_GAIN and not self._settings.cuda_graphs:
            trial = Trial(failure="they are slower here")
        self.placement = replace(self.placement, graphs=not trial.failure)
        if trial.failure:
            graphs.release()
        else:
            self._graphs = graphs
        return trial

    def persevering(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except Exception as error:
                fallback = None if isinstance(error, TagloomError) else self._fallback(error)
                if not fallback:
                    raise
            gc.collect()  # here, where the error no longer holds the pass's tensors
            self.trainer.adapter.clear_gradients()
            self.follow(fallback)

    def _fallback(self, error: Exception) -> Placement | None:
        placement = self.placement
        if placement.sharded:  # the other processes could not follow
            return None
        if (
            is_out_of_memory(error)
            and self._footprint
            and (leaner := tighter(self._footprint, self._settings, placement))
        ):
            changes = set(leaner.describe(self._settings.batch_size)) - set(
                placement.describe(self._settings.batch_size)
            )
            self._note(" ".join(["The card ran out of memory, so training holds less on it.", *sorted(changes)]))
            return replace(leaner, graphs=False)
        if placement != placement.exact_and_plain():
            self._note(f"Training goes on without its fast ways, since one failed: {first_line(error)}.")
            return placement.exact_and_plain()
        if placement.int8_layers:
            self._note(f"Training goes on without 8-bit products: {first_line(error)}.")
            return replace(placement, int8_layers=())
        if is_out_of_memory(error) and self._is_confined:  # Windows can still spill into RAM
            self._is_confined = False
            self._hardware.confine(False)
            return placement
        return None

    def _parts(self, batch: Batch) -> list[Batch]:
        return batch.split(self.placement.images_at_once)

    def _pass(self, batch: Batch) -> Tensor:
        if self._graphs and batch.shape in self._graphs.shapes:
            return self._graphs.run(batch)
        if self._graphs and self.placement.spare_bytes < self.placement.needed_bytes:
            self._graphs.release()
        return self.trainer.run_pass(batch, self._updates_in_pass)

    @property
    def _updates_in_pass(self) -> bool:
        return self._graphs is not None and self._can_update_in_pass

    @property
    def _can_update_in_pass(self) -> bool:
        one_pass = self._settings.accumulation * self._settings.global_batch == self.placement.images_at_once
        return one_pass and self.trainer.updater.replayable
