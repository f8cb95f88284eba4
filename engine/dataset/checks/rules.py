"""Where the tag rules and a dataset's captions do not meet."""

from collections.abc import Iterator
from itertools import chain

from ...captions.caption import split_tags
from ...captions.sentences import TRIGGER_PLACE
from ...errors import Problem
from ..caption_set import CaptionSet


def preview_warnings(captions: CaptionSet) -> list[Problem]:
    """Those that need no pixels and no tokens."""
    return [*captions.dataset.warnings, *_unmatched_rules(captions)]


def _unmatched_rules(captions: CaptionSet) -> Iterator[Problem]:
    if not any(rules.remove_tags or rules.rename_tags or rules.tag_weights for rules in captions.recipe.rules):
        return
    pieces = _pieces(captions)
    for rules in captions.recipe.rules:
        for entry in rules.unmatched(pieces):
            remedy = "Check its spelling. A rule matches whole tags, and not words within a tag or a sentence."
            yield Problem(f"The tag rule for '{entry}' matches nothing", remedy, kind="unmatched_rule")
        pieces = {(rules.renamed(text, is_tag), is_tag) for text, is_tag in pieces}


def _pieces(captions: CaptionSet) -> set[tuple[str, bool]]:
    """Each text that a rule may meet, and whether as a tag."""
    written = [example.caption for example in captions.dataset.examples]
    written += [line for caption in written for line in caption.lines]
    tags = set(chain.from_iterable(caption.tags for caption in written))
    others = {text for caption in written for text in (caption.main, caption.tail)}
    if captions.varies:  # a draw of each shows most of what wildcards give, and their choices the rest
        drawn = (captions.recipe.variants.choose(caption, key) for caption in written for key in range(4))
        tags |= {text for caption in drawn for text in caption.pieces}
        tags |= {choice for text in tags | others for choice in split_tags(text.translate(_BRACES_TO_COMMAS))}
    return {(text, True) for text in tags} | {(text, False) for text in others}


_BRACES_TO_COMMAS = str.maketrans("{|}", ",,,")


def unfilled_trigger(captions: CaptionSet) -> Problem | None:
    if any(rules.trigger for rules in captions.recipe.rules):
        return None
    for example in captions.dataset.examples:
        if TRIGGER_PLACE in "".join(example.caption.pieces):
            cause = f"its caption holds {TRIGGER_PLACE}, and no trigger is set"
            return Problem(cause, "Set trigger to the word that belongs there.", example.path, kind="missing_trigger")
    return None
