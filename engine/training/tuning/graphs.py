"""Replaying passes as CUDA graphs: one for each shape of batch, all in the same memory."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

from torch import Tensor

from ...families.model import Model
from ...runs.job import TrainingJob
from ..batch import Batch, Shape, part_sizes
from ..data.batches import tokenize
from ..machine.hardware import Hardware
from ..machine.team import Team
from ..placement.packing import new_buffer, packed_bytes, views_like
from .recorder import Recorder

_MOST_GRAPHS = 64
_BATCHES_AHEAD = 5000


class Graphs:
    """A shape's first pass is eager, since libraries set themselves up in it. It is recorded when it comes again."""

    def __init__(
        self,
        run_pass: Callable[[Batch], Tensor],
        like: Batch,
        shapes: Iterable[Shape],
        hardware: Hardware,
        recorder: Recorder,
        pool_bytes: int,
    ) -> None:
        self.shapes = sorted(shapes, key=lambda shape: shape.size, reverse=True)
        self.like = like
        self._run_pass = run_pass
        self._hardware = hardware
        self._recorder = recorder
        self._pool_bytes = pool_bytes
        self._warm: set[Shape] = set()
        self._replays: dict[Shape, tuple[Batch, Callable[[], Tensor]]] = {}  # each with its inputs
        input_bytes = max(packed_bytes(like.stand_in(shape).tensors()) for shape in self.shapes)
        hardware.release_memory()
        self._inputs = new_buffer(input_bytes, hardware.device)

    @property
    def holds_memory(self) -> bool:
        return bool(self._replays)

    def is_warm(self, shape: Shape) -> bool:
        return shape in self._warm

    def run(self, batch: Batch) -> Tensor:
        if not self.is_warm(batch.shape):
            return self.run_eagerly(batch)
        self.record(batch.shape)
        inputs, replay = self._replays[batch.shape]
        for own, tensor in zip(inputs.tensors(), batch.tensors(), strict=True):
            own.copy_(tensor, non_blocking=True)
        return replay()

    def run_eagerly(self, batch: Batch) -> Tensor:
        with self._recorder.session():
            loss = self._run_pass(batch)
        self._warm.add(batch.shape)
        return loss

    def record(self, shape: Shape) -> None:
        """Unless it is recorded already."""
        if shape in self._replays:
            return
        like = self.like.stand_in(shape)
        views = views_like(like.tensors(), self._inputs.zero_())
        inputs = like.map(lambda _: next(views))
        with self._recorder.session():
            self._replays[shape] = inputs, self._recorder.record(partial(self._run_pass, inputs), self._pool_bytes)

    def release(self) -> None:
        """Give up their memory. They are recorded again as they are needed."""
        self._replays = {}
        self._hardware.release_memory()


def pass_shapes(job: TrainingJob, model: Model, like: Batch, team: Team, done: int, images_at_once: int) -> list[Shape]:
    """The commonest among the coming passes. Any other runs eagerly."""
    size = job.settings.accumulation
    trims_text = model.text_length(like.tokens) is not None
    shapes: Counter[Shape] = Counter()
    for picks in islice(job.plan.batches(done * size), min((job.last_step - done) * size, _BATCHES_AHEAD)):
        framing = job.plan.framings_of(picks)[0]
        shape = like.shape._replace(
            height=framing.height // model.latent_step, width=framing.width // model.latent_step
        )
        for places in team.shares(len(picks.rows), job.settings.batch_size):
            own = picks.take(places if len(places) else slice(1))
            if trims_text:
                shape = shape._replace(text_length=model.text_length(tokenize(model, job.captions, own)[0]) or 0)
            for images in part_sizes(len(own.rows), images_at_once):
                shapes[shape._replace(images=images)] += 1
    return [shape for shape, _ in shapes.most_common(_MOST_GRAPHS)]
