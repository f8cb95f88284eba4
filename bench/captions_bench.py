"""Drawing and tokenizing a caption, against shuffling a string and calling transformers' fast tokenizer on it."""

import random
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from synthetic import tag_lists
from transformers import CLIPTokenizerFast

from tagloom.engine.captions.caption import Caption
from tagloom.engine.captions.recipe import CaptionRecipe
from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.dataset.dataset import Dataset, Example
from tagloom.engine.demo.model import write_model

ROUNDS = 5


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[str, str, float, float]]:
    write_model(scratch / "model", "sd15")
    tokenizer = CLIPTokenizerFast.from_pretrained(scratch / "model" / "tokenizer")
    lists = tag_lists(200 if options.tiny else 10_000)
    texts = [", ".join(["a photo", *tags]) for tags in lists]

    def baseline(_: int) -> None:
        for text in texts:
            main, *tags = text.split(", ")
            random.shuffle(tags)
            tokenizer(", ".join([main, *tags]), padding="max_length", truncation=True)

    for case, weighted in (("plain", False), ("weighted", True)):
        weights = tuple(1 + weighted * (place % 4) / 2 for place in range(len(lists[0])))
        examples = (
            Example(f"{n}.png", "", Caption("a photo", tuple(tags), weights, weighted=weighted))
            for n, tags in enumerate(lists)
        )
        captions = CaptionSet(Dataset(tuple(examples)), CaptionRecipe.from_settings({"shuffle_tags": True}))

        def ours(epoch: int, captions: CaptionSet = captions) -> None:
            for block in captions.blocks(captions.picks(epoch)):
                captions.recipe.limit.tokens(captions.draft(block))

        # Interleaved, and the median: the first round also builds the table of tags.
        seconds: dict[object, list[float]] = {ours: [], baseline: []}
        for epoch in range(ROUNDS):
            for work in (ours, baseline):
                start = time.perf_counter()
                work(epoch)
                seconds[work].append(time.perf_counter() - start)
        mine, theirs = (statistics.median(times) / len(lists) * 1e6 for times in seconds.values())
        yield f"{case} shuffle, cut and tokenize", "µs/caption", mine, theirs
        if not weighted:  # by the second case the tags are tokenized already
            yield (
                "first epoch, which builds the table of tags",
                "µs/caption",
                seconds[ours][0] / len(lists) * 1e6,
                theirs,
            )
