"""A dataset with a recipe. Previews and training both draw from it, so they cannot differ."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from ..captions.caption import Caption
from ..captions.draft import CaptionTable, Draft, DrawKeys, draft_of, row_widths
from ..captions.draw import Draw, read_draws
from ..captions.dropout import CaptionDropout, TagDropout
from ..captions.lexicon import Ints, Lexicon
from ..captions.recipe import CaptionRecipe, CaptionStep
from ..captions.rules import TagRules
from ..errors import TagloomError
from ..randomness import Keys, derive, text_key, uniform
from ..settings import DatasetSettings
from ..settings.tokenizers import DEFAULT_TOKENIZER
from .dataset import Dataset, Example
from .formats.reading import read_dataset
from .join import joined

_BLOCK_CELLS = 16_384  # a block's arrays stay in the processor's cache


class Picks(NamedTuple):
    """Images that are picked for training, all in one epoch."""

    epoch: int
    rows: Ints  # into the dataset's examples
    repeats: Ints

    def take(self, index: Ints | slice) -> "Picks":
        return Picks(self.epoch, self.rows[index], self.repeats[index])


@dataclass(frozen=True)
class CaptionSet:
    dataset: Dataset
    recipe: CaptionRecipe
    expected_tokenizer: str = DEFAULT_TOKENIZER  # of the model that it is likely to meet

    @classmethod
    def from_settings(
        cls, values: Mapping[str, Any], read: Callable[[DatasetSettings], Dataset] = read_dataset
    ) -> "CaptionSet":
        recipe = CaptionRecipe.from_settings(values)
        return cls(read(DatasetSettings.pick(values)), recipe)

    def then(self, step: CaptionStep) -> "CaptionSet":
        return replace(self, recipe=self.recipe.then(step))

    def joined(self, other: "CaptionSet") -> "CaptionSet":
        """Under this one's seed. Each keeps the tag rules that it starts with; all other steps must be the same."""
        if self.recipe.steps == other.recipe.steps:
            first, second = (self, other)
        else:
            first, second = (self._ruled(), other._ruled())
        if first.recipe.steps != second.recipe.steps:
            raise TagloomError(
                "The two sets went through different steps", "Join them first; only Tag Rules may differ."
            )
        return replace(first, dataset=joined(first.dataset, second.dataset))

    def _ruled(self) -> "CaptionSet":
        """With its leading tag rules written into the captions."""
        rules: list[Any] = list(takewhile(lambda step: isinstance(step, TagRules), self.recipe.steps))
        examples = self.dataset.examples
        for step in rules:
            captions = step.rewritten([example.caption for example in examples])
            examples = tuple(e._replace(caption=caption) for e, caption in zip(examples, captions, strict=True))
        return replace(self.only(examples), recipe=replace(self.recipe, steps=self.recipe.steps[len(rules) :]))

    def counted_by(self, tokenizer: str | None = None) -> "CaptionSet":
        """For a model with this tokenizer. None is for an unknown model."""
        tokenizer = tokenizer or self.recipe.limit.tokenizer or self.expected_tokenizer
        limit = self.recipe.limit
        grows = limit.grows and not limit.max_tokens and tokenizer == limit.counter and limit.chunk < limit.most
        room = self._room_needed() if grows else None
        return replace(self, recipe=self.recipe.counted_by(tokenizer, room))

    def _room_needed(self) -> int:
        """For the longest caption. It is kept with the dataset, since previews ask at every redraw."""
        recipe = self.recipe
        key = (recipe.variants, recipe.rules, recipe.shuffle, recipe.limit.truncate)
        if key not in self.dataset.rooms_needed:
            captions = [example.caption for example in self.dataset.examples if example.multiply]
            if self.varies:
                captions = [longest for caption in captions for longest in recipe.variants.longest(caption)]
            room = recipe.limit.chunk
            lexicon = Lexicon(recipe.limit.counter)
            for block in _in_blocks(row_widths(captions)):
                if room < recipe.limit.most:
                    room = max(room, recipe.room_needed(draft_of(captions[block], lexicon)))
            self.dataset.rooms_needed[key] = room
        return self.dataset.rooms_needed[key]

    @cached_property
    def varies(self) -> bool:
        """Whether any caption's text is drawn from lines or wildcards."""
        return any(self.recipe.variants.varies(example.caption) for example in self.dataset.examples)

    def accepted(self) -> "CaptionSet":
        return replace(self, dataset=self.dataset.accepted())

    def of_prompts(self, prompts: Iterable[Caption]) -> "CaptionSet":
        """Those texts as they are, under this set's token limit."""
        examples = tuple(Example(str(number), "", prompt) for number, prompt in enumerate(prompts))
        return CaptionSet(Dataset(examples), CaptionRecipe(steps=(replace(self.recipe.limit, balanced_order=False),)))

    def without_dropout(self) -> "CaptionSet":
        steps = tuple(step for step in self.recipe.steps if not isinstance(step, TagDropout | CaptionDropout))
        whole = (e._replace(caption=e.caption._replace(tag_dropout=0, cond_dropout=0)) for e in self.dataset.examples)
        return replace(self.only(whole), recipe=replace(self.recipe, steps=steps))

    def once(self) -> Picks:
        """Every image once, whatever its repeats."""
        return Picks(0, np.arange(count := len(self.dataset.examples)), np.zeros(count, np.int64))

    def only(self, examples: Iterable[Example]) -> "CaptionSet":
        """Some of the images, so that the rest is not tokenized. Repeats count among these examples alone."""
        return replace(self, dataset=replace(self.dataset, examples=tuple(examples)))

    def first_draw(self, row: int, epoch: int) -> tuple["CaptionSet", Picks]:
        """A set of that one image, and the example's first pick in it if it has one."""
        examples = self.dataset.examples
        first = row
        while first and examples[first - 1].name == examples[row].name:  # its repeats count on from these
            first -= 1
        alone = self.only(examples[first : row + 1])
        picks = alone.picks(epoch)
        return alone, picks.take(np.flatnonzero(picks.rows == row - first)[:1])

    @cached_property
    def _table(self) -> CaptionTable:
        return CaptionTable([example.caption for example in self.dataset.examples], Lexicon(self.recipe.limit.counter))

    @cached_property
    def _widths(self) -> Ints:
        return row_widths(example.caption for example in self.dataset.examples)

    @cached_property
    def _namesakes(self) -> Ints:
        """For each example, the first of the same image. A list may name one image several times."""
        firsts: dict[str, int] = {}
        return np.array([firsts.setdefault(e.name, row) for row, e in enumerate(self.dataset.examples)], np.int64)

    @cached_property
    def _image_keys(self) -> Keys:
        return derive(self.recipe.seed, [text_key(example.name) for example in self.dataset.examples])

    @cached_property
    def multiplies(self) -> np.ndarray:
        return np.array([example.multiply for example in self.dataset.examples], np.float64)

    def picks(self, epoch: int) -> Picks:
        """Each image with each of its repeats, in the dataset's order."""
        fraction, whole = np.modf(self.multiplies)
        counts = whole.astype(np.int64) + (uniform(self._image_keys, epoch, "multiply") < fraction)
        rows = np.repeat(np.arange(len(counts)), counts)
        return Picks(epoch, rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[self._namesakes[rows]])

    def keys(self, picks: Picks) -> Keys:
        return derive(self._image_keys[picks.rows], picks.epoch, picks.repeats)

    def draft(self, picks: Picks) -> Draft:
        rows = picks.rows
        keys = self.keys(picks)
        variants = self.recipe.variants
        turns = picks.epoch * np.maximum(self.multiplies[rows].astype(np.int64), 1) + picks.repeats
        draw_keys = DrawKeys(keys, self._image_keys[rows], turns)
        if self.varies:
            pairs = zip(rows.tolist(), keys.tolist(), strict=True)
            chosen = [variants.choose(self.dataset.examples[row].caption, key) for row, key in pairs]
            draft = CaptionTable(chosen, Lexicon(self.recipe.limit.counter)).draft(np.arange(len(rows)), draw_keys)
        else:
            draft = self._table.draft(rows, draw_keys)
        self.recipe.apply(draft)
        return draft

    def blocks(self, picks: Picks) -> Iterator[Picks]:
        """`picks` in runs that make drafts of a bounded size."""
        return map(picks.take, _in_blocks(self._widths[picks.rows]))

    def read(self, picks: Picks, draft: Draft) -> Iterator[Draw]:
        pairs = zip(picks.rows.tolist(), picks.repeats.tolist(), strict=True)
        origins = [(self.dataset.examples[row].name, picks.epoch, repeat) for row, repeat in pairs]
        return read_draws(draft, self.recipe.limit, origins)

    def preview(self, epoch: int = 0, epochs: int = 1) -> Iterator[Draw]:
        """The draws of `epochs` epochs from `epoch` on, by epoch, image and repeat."""
        for number in range(epoch, epoch + epochs):
            for block in self.blocks(self.picks(number)):
                yield from self.read(block, self.draft(block))


def _in_blocks(widths: Ints) -> Iterator[slice]:
    start = 0
    while start < len(widths):
        widest = np.maximum.accumulate(widths[start : start + _BLOCK_CELLS // 2])
        cells = widest * np.arange(1, len(widest) + 1)  # of a block that ends at each draw
        fitting = int(np.count_nonzero(cells <= _BLOCK_CELLS))
        end = start + max(1, fitting)
        yield slice(start, end)
        start = end
