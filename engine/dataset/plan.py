"""Which images each batch holds. The plan follows from the seed, so resuming needs only a step number."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from ..randomness import derive
from .caption_set import CaptionSet, Picks
from .images.buckets import Framing


class Plan:
    def __init__(self, captions: CaptionSet, framings: Sequence[Framing], batch_size: int) -> None:
        self._captions = captions
        self._batch_size = batch_size
        buckets: dict[object, int] = {}
        kinds = ((f.width, f.height, e.batch_id) for f, e in zip(framings, captions.dataset.examples, strict=True))
        self._buckets = np.array([buckets.setdefault(kind, len(buckets)) for kind in kinds])
        self._alike = not (captions.multiplies % 1).any()  # every epoch has the same length

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Picks]:
        """The epoch's batches from the `first` on. A bucket's last batch may be short."""
        picks = self._captions.picks(epoch)
        keys = self._captions.keys(picks)
        buckets = self._buckets[picks.rows]
        order = np.lexsort((derive(keys, "batch"), buckets))
        sorted_buckets = buckets[order]
        place = np.arange(len(order)) - np.searchsorted(sorted_buckets, sorted_buckets)
        starts = np.flatnonzero(place % self._batch_size == 0)
        ends = np.append(starts[1:], len(order))
        for batch in np.argsort(derive(keys[order[starts]], "batch order"))[first:]:
            yield picks.take(order[starts[batch] : ends[batch]])

    def batches_in(self, epoch: int) -> int:
        sizes = np.bincount(self._buckets[self._captions.picks(epoch).rows])
        return int((-(-sizes // self._batch_size)).sum())

    def batches_for(self, epochs: int) -> int:
        return self.batches_in(0) * epochs if self._alike else sum(map(self.batches_in, range(epochs)))

    def locate(self, done: int) -> tuple[int, int]:
        """The epoch and batch that come after `done` batches."""
        if self._alike:
            return divmod(done, self.batches_in(0))
        epoch = 0
        while done >= (length := self.batches_in(epoch)):
            done = done - length
            epoch = epoch + 1
        return epoch, done

    def batches(self, done: int) -> Iterator[Picks]:
        """Every batch after `done` batches, without end."""
        epoch, first = self.locate(done)
        yield from self.epoch(epoch, first)
        for later in count(epoch + 1):
            yield from self.epoch(later)
