"""Which images each batch holds. The plan follows from the seed, so resuming needs only a step number."""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache, partial
from itertools import count

import numpy as np

from ..captions.lexicon import Ints
from ..randomness import derive
from ..settings import TrainSettings
from ..settings.training_groups import BucketSettings
from .caption_set import CaptionSet, Picks
from .images.buckets import Framing, frame
from .images.loading import Picture

DEFAULT_RESOLUTION = 512  # SD 1.5's, where no model is named
_EPOCHS_FOR_A_MEAN = 12


class Plan:
    def __init__(self, captions: CaptionSet, framings: Sequence[Sequence[Framing]], batch_size: int) -> None:
        """`framings` holds each example's, for each resolution."""
        self.framings = framings
        self._captions = captions
        self._batch_size = batch_size
        buckets: dict[object, int] = {}
        rows = []
        for own in framings:
            kinds = ((f.width, f.height, e.batch_id) for f, e in zip(own, captions.dataset.examples, strict=True))
            rows.append([buckets.setdefault(kind, len(buckets)) for kind in kinds])
        self._buckets = np.array(rows, np.int64)
        fills_alike = len(framings) == 1 or batch_size == 1
        self._alike = fills_alike and not (captions.multiplies % 1).any()  # every epoch has the same length
        self._starts = [0]  # of the epochs that were counted, in batches
        self._counting = threading.Lock()

    @classmethod
    def of(cls, captions: CaptionSet, pictures: Sequence[Picture], settings: TrainSettings) -> "Plan":
        buckets = BucketSettings.pick(vars(settings))
        first = settings.resolution or DEFAULT_RESOLUTION
        resolutions = [first, *(other for other in buckets.other_resolutions if other != first)]
        framed = cache(partial(frame, rules=buckets))
        framings = [[framed(one.width, one.height, resolution) for one in pictures] for resolution in resolutions]
        return cls(captions, framings, settings.global_batch)

    @property
    def drawn_images(self) -> int:
        return int(np.count_nonzero(self._captions.multiplies))

    def framings_of(self, picks: Picks) -> list[Framing]:
        return [self.framings[turn][row] for turn, row in zip(self._turns(picks), picks.rows, strict=True)]

    def _turns(self, picks: Picks) -> Ints:
        """An image's draws go round the resolutions."""
        return (picks.epoch + picks.repeats + picks.rows) % len(self.framings)

    def _buckets_of(self, picks: Picks) -> Ints:
        return self._buckets[self._turns(picks), picks.rows]

    def epoch(self, epoch: int, first: int = 0) -> Iterator[Picks]:
        """The epoch's batches from the `first` on. A bucket's last batch may be short."""
        picks = self._captions.picks(epoch)
        keys = self._captions.keys(picks)
        buckets = self._buckets_of(picks)
        order = np.lexsort((derive(keys, "batch"), buckets))
        sorted_buckets = buckets[order]
        place = np.arange(len(order)) - np.searchsorted(sorted_buckets, sorted_buckets)
        starts = np.flatnonzero(place % self._batch_size == 0)
        ends = np.append(starts[1:], len(order))
        for batch in np.argsort(derive(keys[order[starts]], "batch order"))[first:]:
            yield picks.take(order[starts[batch] : ends[batch]])

    def batches_in(self, epoch: int) -> int:
        sizes = np.bincount(self._buckets_of(self._captions.picks(epoch)))
        return int(np.ceil(sizes / self._batch_size).sum())

    def images_in_batch(self) -> Fraction:
        """The mean over the first epochs."""
        epochs = 1 if self._alike or self._batch_size == 1 else _EPOCHS_FOR_A_MEAN
        images = sum(len(self._captions.picks(epoch).rows) for epoch in range(epochs))
        return Fraction(max(images, 1), max(self.batches_for(epochs), 1))

    def batches_for(self, epochs: int) -> int:
        if self._alike:
            return self.batches_in(0) * epochs
        return sum(map(self.batches_in, range(epochs)))

    def locate(self, done: int) -> tuple[int, int]:
        """The epoch and batch that come after `done` batches."""
        with self._counting:  # batches are prepared in another thread
            while self._starts[-1] <= done and not (self._alike and self._starts[1:]):
                self._starts.append(self._starts[-1] + self.batches_in(len(self._starts) - 1))
        if self._alike:
            return divmod(done, self._starts[1])
        epoch = bisect_right(self._starts, done) - 1
        return epoch, done - self._starts[epoch]

    def batches(self, done: int) -> Iterator[Picks]:
        """Every batch after `done` batches, without end."""
        epoch, first = self.locate(done)
        yield from self.epoch(epoch, first)
        for later in count(epoch + 1):
            yield from self.epoch(later)
