"""Steps in the fastest way that works. When a way fails or the card runs out, the step is tried again in another."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from torch import Tensor

from ..errors import TagloomError
from ..jobs.events import Watcher
from ..jobs.failures import first_line, is_out_of_memory, is_out_of_ram
from .batch import Batch, Shape
from .placement.blocks import Blocks
from .placement.placement import Placement
from .placement.planner import Planned, tighter
from .step import Trainer
from .tuning.graphs import Graphs
from .tuning.pace import PaceWatch
from .tuning.proof import prove
from .tuning.record import Trial, TuningRecord, proof_name
from .tuning.recorder import Recorder
from .tuning.timing import LEAST_GAIN

T = TypeVar("T")
SPILLING_NOTE = "Training takes the last of the card's memory. Windows may keep a part in RAM, which is far slower."
_ROOM_BETWEEN_STEPS = 2 << 30  # for text, samples and validation. With less to spare, the graphs make way


class GraphRequest(NamedTuple):
    like: Batch
    shapes: Callable[[int], Sequence[Shape]]  # for so many images at once
    recorder: Recorder
    record: TuningRecord
    watch: Watcher = lambda *_: None


class Stepper:
    def __init__(self, trainer: Trainer, blocks: Blocks, planned: Planned, note: Callable[[str], None]) -> None:
        self.placement = planned.placement
        self.trainer = trainer
        self.blocks = blocks
        self.pace = PaceWatch(trainer.predictor.hardware, note)
        self._footprint = planned.footprint
        self._note = note
        self._settings = trainer.predictor.settings
        self._hardware = trainer.predictor.hardware
        self._graphs: Graphs | None = None
        self._graph_request: GraphRequest | None = None
        self._ran_out_between_steps = False
        self._is_confined = self._footprint is not None
        self._hardware.confine(self._is_confined)

    @property
    def is_tight(self) -> bool:
        has_room = self.placement.spare_bytes >= _ROOM_BETWEEN_STEPS and not self._ran_out_between_steps
        return self.placement.graphs and not has_room

    def make_room(self) -> None:
        if self._graphs and self.is_tight:
            self._graphs.release()

    def between_steps(self, work: Callable[[], T]) -> T:
        self.make_room()
        return self.persevering(work, self._roomier)

    def step(self, batches: Sequence[Batch], number: int) -> Tensor:
        if self._graph_request and self.placement.graphs and not self._graphs:  # the plan has changed since
            self.replay(self._graph_request, number)
        self.trainer.updater.begin(number)
        losses = self.persevering(lambda: [self._pass(part) for batch in batches for part in self._parts(batch)])
        return self.trainer.finish(losses, number, updated=self._updates_in_pass)

    def follow(self, placement: Placement) -> None:
        self._graphs = None
        self.pace.expect(0)
        self.placement = placement
        self._hardware.release_memory()
        self.blocks.follow(placement)

    def replay(self, request: GraphRequest, number: int) -> Trial:
        """From step `number` on, passes are CUDA graphs, if these are right and no slower."""
        self._graph_request = request
        planned = self.placement
        while True:
            try:
                trial = self._try_graphs(request, number)
                break
            except Exception as error:  # a capture may raise anything
                trial = Trial(failure=first_line(error))
                leaner = self._leaner(error)
                if not self._hardware.is_usable():
                    self._remember(request.record, trial)
            self._clear_up()
            if not (leaner and leaner.graphs):  # eager passes need less, and are faster than swapping
                break
            self.follow(leaner)
        if trial.gain < 1 / LEAST_GAIN and not self._settings.cuda_graphs:
            trial = Trial(failure="they are slower here")
        if trial.failure:
            self.follow(replace(planned, graphs=False))
        elif self.placement != planned:
            self._announce(planned, self.placement)
        return trial

    def persevering(self, work: Callable[[], T], fallback: Callable[[Exception], Placement | None] | None = None) -> T:
        while True:
            try:
                return work()
            except Exception as error:
                is_hopeless = isinstance(error, TagloomError) or is_out_of_ram(error)
                if is_hopeless or self.placement.sharded:  # the other processes could not follow
                    raise
                placement = (fallback or self._plainer)(error)
                if not placement:
                    raise
            self._clear_up()
            if placement != self.placement:
                self.follow(placement)

    def _try_graphs(self, request: GraphRequest, number: int) -> Trial:
        placement = self.placement
        run_pass = partial(self.trainer.run_pass, updates=self._can_update_in_pass)
        shapes = request.shapes(placement.images_at_once)
        self._graphs = Graphs(run_pass, request.like, shapes, self._hardware, request.recorder, placement.pass_bytes)
        trial = request.record.trials.get(proof_name(self._settings, placement))
        if trial and not (trial.failure and self._settings.cuda_graphs):
            return trial.recalled()
        trial = prove(self._graphs, self.trainer, number, request.watch)
        self._remember(request.record, trial)
        return trial

    def _remember(self, record: TuningRecord, proof: Trial) -> None:
        record.trials[proof_name(self._settings, self.placement)] = proof
        record.save()

    def _clear_up(self) -> None:
        """After a failure, once its error no longer holds the work's tensors."""
        gc.collect()
        self.trainer.adapter.clear_gradients()
        if self._graphs:
            self._graphs.release()

    def _roomier(self, error: Exception) -> Placement | None:
        """For work between steps."""
        if not is_out_of_memory(error):
            return None
        if self._graphs and self._graphs.holds_memory:
            self._ran_out_between_steps = True
            return self.placement
        return self._plainer(error)

    def _plainer(self, error: Exception) -> Placement | None:
        placement = self.placement
        if leaner := self._leaner(error):
            self._announce(placement, leaner)
            return leaner
        if placement != placement.exact_and_plain():
            self._note(f"Training goes on without its fast ways, since one failed: {first_line(error)}.")
            return placement.exact_and_plain()
        if placement.int8_layers:
            self._note(f"Training goes on without 8-bit products: {first_line(error)}.")
            return replace(placement, int8_layers=())
        if is_out_of_memory(error) and self._is_confined:
            self._note(SPILLING_NOTE)
            self._is_confined = False
            self._hardware.confine(False)
            return placement
        return None

    def _leaner(self, error: Exception) -> Placement | None:
        if not (is_out_of_memory(error) and self._footprint):
            return None
        return tighter(self._footprint, self._settings, self.placement)

    def _announce(self, before: Placement, leaner: Placement) -> None:
        batch_size = self._settings.batch_size
        changes = set(leaner.describe(batch_size)) - set(before.describe(batch_size))
        self._note(" ".join(["The card ran out of memory, so training holds less on it.", *sorted(changes)]))

    def _parts(self, batch: Batch) -> list[Batch]:
        return batch.split(self.placement.images_at_once)

    def _pass(self, batch: Batch) -> Tensor:
        graphs = self._graphs
        if not graphs:
            with self.pace.timing(batch.shape):
                return self.trainer.run_pass(batch, False)
        if graphs.is_warm(batch.shape):
            graphs.record(batch.shape)
            with self.pace.timing(batch.shape):
                return graphs.run(batch)
        if self.placement.spare_bytes < self.placement.pass_bytes:  # no room for an eager pass beside them
            graphs.release()
        if batch.shape in graphs.shapes:
            return graphs.run_eagerly(batch)
        return self.trainer.run_pass(batch, self._updates_in_pass)

    @property
    def _updates_in_pass(self) -> bool:
        return self._graphs is not None and self._can_update_in_pass

    @property
    def _can_update_in_pass(self) -> bool:
        one_pass = self._settings.accumulation * self._settings.global_batch == self.placement.images_at_once
        return one_pass and self.trainer.updater.replayable
