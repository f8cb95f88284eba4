"""The tags that a trained file may list. People publish that file, so it gets no text that the model did not get."""

import re
from collections import Counter
from functools import cache

import numpy as np

from ..captions.caption import split_tags
from ..captions.draft import TagStatus
from .caption_set import CaptionSet

_MOST_WORDS = 4
_MOST_CHARACTERS = 40  # beyond these it is rather a description


def count_trained_tags(captions: CaptionSet) -> Counter[str]:
    """Over one draw of each image that is trained: triggers, and short tags and main prompts, but no sentences."""
    triggers = triggers_of(captions)
    pieces: Counter[tuple[str, bool]] = Counter()
    for block in captions.blocks(captions.once().take(np.flatnonzero(captions.multiplies))):
        draft = captions.draft(block)
        seen = draft.statuses == TagStatus.SEEN
        is_prose = draft.sentences | (draft.shortened[:, None] & ~draft.tags)
        pieces.update(zip(draft.lexicon.texts[draft.pieces[seen]].tolist(), is_prose[seen].tolist(), strict=True))
    tags: Counter[str] = Counter()
    for (text, prose), count in pieces.items():
        for trigger in triggers:
            if whole_word(trigger).search(text):
                tags[trigger] += count
                text = "" if text == trigger else text.removeprefix(f"{trigger}, ")
        if not prose and _is_short(text):
            tags[text] += count
    return tags


def triggers_of(captions: CaptionSet) -> list[str]:
    return [word for rules in reversed(captions.recipe.rules) for word in split_tags(rules.trigger or "")]


@cache
def whole_word(text: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w-]){re.escape(text)}(?![\w-])")


def _is_short(text: str) -> bool:
    return 0 < len(text) <= _MOST_CHARACTERS and len(text.replace("_", " ").split()) <= _MOST_WORDS
