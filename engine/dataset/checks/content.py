"""What is doubtful in a dataset that can be read. Each function yields warnings of one kind."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ...captions.grammar import is_taggers
from ...captions.made_up_words import is_made_up
from ...captions.recipe import CaptionRecipe
from ...captions.trigger import whole_word
from ...errors import Problem
from ..caption_set import CaptionSet
from ..dataset import Example
from ..images.buckets import Framing, enlargement
from ..images.loading import Picture
from ..join import draws_by_folder

_UNEVEN = 3
_TRIGGER_PLACES = 3
_BLURRING_SCALE = 1.25
_USUAL_SHARE = 0.6  # of a folder's captions, for words to count as its trigger


def unsplit_tags(examples: Sequence[Example]) -> Iterator[Problem]:
    for example in examples:
        caption = example.caption
        if not caption.tags and len(re.findall(r"[^\W_]_\w\S* ", caption.main + " ")) >= 3:
            cause = "its caption looks like tags with spaces between them, and is read as one prompt"
            yield Problem(cause, "Set caption_separator to a space.", example.path, kind="separator")


def uneven_folders(examples: Sequence[Example]) -> Iterator[Problem]:
    """Unless the user has set their repeats apart."""
    if len({example.multiply for example in examples if not example.caption.regularises}) > 1:
        return
    draws = draws_by_folder(examples)
    most = max(draws, key=draws.__getitem__, default="")
    for folder, count in draws.items():
        if count and draws[most] >= _UNEVEN * count:
            cause = f"An epoch draws {count:g} images from {folder or '.'}/ and {draws[most]:g} from {most or '.'}/"
            yield Problem(cause, "If both matter alike, turn on balance_folders.", kind="uneven_folders")


def small_images(
    examples: Sequence[Example], pictures: Sequence[Picture], framings: Sequence[Framing]
) -> Iterator[Problem]:
    for example, picture, framing in zip(examples, pictures, framings, strict=True):
        if (scale := enlargement(picture.width, picture.height, framing)) >= _BLURRING_SCALE:
            cause = f"only {picture.width}x{picture.height}, so it is enlarged {scale:.1f} times and teaches blur"
            yield Problem(cause, "Use a larger version, or turn upscale off.", example.path, kind="small_image")


def caption_problems(captions: CaptionSet) -> Iterator[Problem]:
    """Judged on the captions as the tag rules leave them, with no shuffle, dropout or length limit."""
    recipe = captions.recipe
    examples = captions.dataset.examples
    unset: dict[str, Any] = dict.fromkeys(("shuffle_tags", "tag_dropout", "cond_dropout", "max_caption_length"))
    plain = captions.only(example._replace(caption=example.caption._replace(**unset)) for example in examples)
    plain = replace(
        plain,
        recipe=CaptionRecipe(
            recipe.seed, (recipe.variants, *recipe.rules, replace(recipe.limit, balanced_order=False))
        ),
    )
    pieces: list[list[str]] = []
    for block in plain.blocks(plain.once()):
        draft = plain.draft(block)
        pieces += ([text for text in row if text] for row in draft.lexicon.texts[draft.pieces * draft.real].tolist())
        for row, draw in zip(block.rows, plain.read(block, draft), strict=True):
            if draw.shortened or draw.dropped:
                yield _over_limit(examples[row], draw.shortened, draw.dropped, recipe)
    yield from _spellings(examples, pieces)
    folders = defaultdict(list)
    for example, own in zip(examples, pieces, strict=True):
        if not example.caption.regularises:
            folders[posixpath.dirname(example.name)].append((example, own))
    if not any(rules.trigger for rules in recipe.rules):
        for folder in folders.values():
            yield from _missing_trigger(folder)


def _over_limit(example: Example, shortened: bool, cut: list[str], recipe: CaptionRecipe) -> Problem:
    limit = recipe.limit
    sentences = {piece.text for piece in example.caption.body if piece.is_sentence}
    if shortened:
        cause = f"its main prompt or first sentence is over {limit.room} tokens, so its end is never seen"
        remedy = "Shorten it"
    elif sentences.intersection(cut):
        cause = f"its caption is over {limit.room} tokens, so its last sentences are never seen"
        remedy = "Shorten it"
    else:
        cause = f"its caption is over {limit.room} tokens by {len(cut)} {'tags' if cut[1:] else 'tag'}"
        remedy = "See in the tag exposure which are rarely seen"
    remedy += ", or raise max_tokens." if limit.room < limit.most else "."
    return Problem(cause, remedy, example.path, kind="over_limit")


def _spellings(examples: Sequence[Example], pieces: list[list[str]]) -> Iterator[Problem]:
    counts = Counter(text for own in pieces for text in own)
    usual: dict[str, str] = {}
    rarer = {}
    for text, _ in counts.most_common():
        key = re.sub(r"[\s_-]+|\.$", "", text.casefold())
        if len(key) > 2 and usual.setdefault(key, text) != text:  # shorter ones are emoticons
            rarer[text] = usual[key]
    for example, own in zip(examples, pieces, strict=True):
        for text in own:
            if other := rarer.pop(text, None):
                cause = f"'{text}' ({counts[text]} in all) is elsewhere spelt '{other}' ({counts[other]})"
                yield Problem(
                    cause, f"Spell them alike, or set rename_tags to: {text} -> {other}", example.path, kind="spelling"
                )


def _missing_trigger(folder: list[tuple[Example, list[str]]]) -> Iterator[Problem]:
    """A trigger leads most captions of a folder. Tags such as 1girl may stand before it."""
    mains: list[str] = []
    for _, own in folder:
        leading = (text.lower() for text in own[:_TRIGGER_PLACES])
        mains += islice((text for text in leading if not is_taggers(text)), 1)
    counts = Counter(word for main in mains for word in dict.fromkeys([*re.findall(r"[\w-]+", main), main]))
    usual = [word for word, count in counts.most_common(20) if count >= max(2, _USUAL_SHARE * len(folder))]
    invented = (word for word in usual if is_made_up(word))
    if trigger := next(invented, None) or next((word for word in usual if mains.count(word) == counts[word]), None):
        for example, own in folder:
            if not whole_word(trigger).search(", ".join(own)):
                cause = f"lacks '{trigger}', which leads {counts[trigger]} of its folder's {len(folder)} captions"
                remedy = "If that is your trigger, add it here, or set trigger."
                yield Problem(cause, remedy, example.path, kind="missing_trigger")
