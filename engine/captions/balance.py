"""Balanced order: the tags of too long a caption take turns at the front."""

from functools import lru_cache

import numpy as np

from ..randomness import derive
from ..settings.captions import LimitSettings
from .caption import JOINER
from .draft import Draft, Role

Size = tuple[int, int, int]  # tokens with the comma, tokens saved by standing last, characters with the joiner


def take_turns(draft: Draft, limit: LimitSettings) -> None:
    """Each caption's tags are packed into groups that fit, and the group whose turn it is moves to the front.

    The groups depend on the image alone, so any run of as many draws as there are groups shows every tag.
    """
    lexicon = draft.lexicon
    real = draft.real
    bare, joined = draft.lengths()
    joined = joined * real
    saved = joined - bare * real
    characters = (lexicon.characters.take(draft.pieces) + len(JOINER)) * real
    # Turns are taken among the first tags that may move. The sentences around them stay on their side.
    begun = np.logical_or.accumulate(draft.tags & (draft.roles > Role.KEPT), axis=1)
    ended = np.logical_or.accumulate(draft.sentences & begun, axis=1)
    fixed = (draft.roles <= Role.KEPT) | (draft.sentences & ~begun)
    # A tag of weight 0 is meant to come last, so it gets no turn.
    has_weight = draft.weights > 0
    shuffles = draft.option("shuffle_tags", 1) > 0
    movable = draft.tags & ~fixed & ~ended & has_weight & shuffles
    token_room = limit.room - (joined * fixed).sum(axis=1)
    if limit.truncate != "hard":  # breaking between tags may waste the end of each chunk but the last
        longest = (joined * (joined <= limit.chunk) * (movable | (draft.roles == Role.KEPT))).max(axis=1)
        token_room -= (limit.room - 1) // limit.chunk * np.maximum(longest - 1, 0)
    character_room = draft.option("max_caption_length", np.inf)[:, 0] + len(JOINER) - (characters * fixed).sum(axis=1)
    crowded = ((joined * movable).sum(axis=1) > token_room) | ((characters * movable).sum(axis=1) > character_room)
    ranks = np.where(fixed, 0, 2)
    for row in np.flatnonzero(crowded):
        columns = np.flatnonzero(movable[row])
        ties = derive(draft.keys.image[row], "balance", draft.places[row, columns])
        columns = columns[np.lexsort((ties, -joined[row, columns]))]
        sizes = tuple(zip(*(part[row, columns].tolist() for part in (joined, saved, characters)), strict=True))
        if groups := _pack(sizes, int(token_room[row]), float(character_room[row])):
            ranks[row, columns[groups[draft.keys.turn[row] % len(groups)]]] = 1
    draft.sort(ranks)


@lru_cache(maxsize=4096)
def _pack(sizes: tuple[Size, ...], token_room: int, character_room: float) -> list[list[int]]:
    """First fit, of sizes that come largest first. A tag that does not fit even alone is in no group."""
    groups: list[list[int]] = []
    totals: list[Size] = []
    for number, (tokens, saved, characters) in enumerate(sizes):
        for group, (used, least_saved, written) in enumerate([*totals, (0, saved, 0)]):
            total = (used + tokens, min(least_saved, saved), written + characters)
            if total[0] - total[1] <= token_room and total[2] <= character_room:
                if group == len(groups):
                    groups.append([])
                groups[group].append(number)
                totals[group : group + 1] = [total]
                break
    return groups
