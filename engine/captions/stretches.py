"""Which clauses of a line belong to prose, where no capital and full stop mark it out."""

from collections.abc import Iterator, Sequence

from .grammar import Clause, clause_of, is_long, opens_with_subject

_REACH = 6  # bare words that prose may list in a row, as in "reeds, grey water, mud, and a boat"
_TAGS_BEHIND = 4  # so many bare words in a row, behind prose that has no end, are tags
_GRAMMAR = (Clause.LINKED, Clause.FINITE)


def prose_stretches(clauses: Sequence[str], closed: bool, leads: bool) -> Iterator[range]:
    """`closed` says that a full stop ends them, and `leads` that they open the caption."""
    kinds = list(map(clause_of, clauses))
    done = 0
    for sign in _signs(clauses, kinds, closed):
        if sign < done:
            continue
        start = _start(clauses, kinds, sign, done)
        end = _end(clauses, kinds, range(start, sign + 1), closed)
        if leads and start == 0 < sign and len(clauses[0].split()) == 1 and clauses[0].islower():
            start = 1  # a trigger
        is_whole = closed and end == len(clauses)
        if is_whole or end - start > 1 or is_long(clauses[start]):  # a few words alone are safe as a tag
            yield range(start, end)
            done = end


def _signs(clauses: Sequence[str], kinds: list[Clause], closed: bool) -> list[int]:
    """The clauses that show prose. In a list, a few words with a verb are rather a title such as "love is war"."""
    is_taggers_list = Clause.TAGGERS in kinds
    signs = _mostly_phrases_from(clauses, kinds) if closed else []
    for number, (clause, kind) in enumerate(zip(clauses, kinds, strict=True)):
        if kind not in _GRAMMAR:
            continue
        is_among_tags = is_taggers_list or (kind == Clause.FINITE and number > 0 and not closed)
        if not is_among_tags or is_long(clause) or opens_with_subject(clause):
            signs.append(number)
    return sorted(signs)


def _mostly_phrases_from(clauses: Sequence[str], kinds: list[Clause]) -> list[int]:
    """The first phrase, if phrases are half of the text from there on. Long ones are known in any language."""
    phrases = [number for number, kind in enumerate(kinds) if kind not in (Clause.BARE, Clause.TAGGERS)]
    if not phrases:
        return []
    first = phrases[0]
    if len(phrases) == 1 and (first > _REACH or not is_long(clauses[first])):
        return []
    in_phrases = sum(len(clauses[number]) for number in phrases)
    if 2 * in_phrases >= sum(map(len, clauses[first:])):
        return [first]
    return []


def _start(clauses: Sequence[str], kinds: list[Clause], sign: int, earliest: int) -> int:
    """Back from the sign of prose to the clause that holds its subject."""
    start = sign
    while start > earliest:
        has_subject = opens_with_subject(clauses[start])
        if has_subject and clauses[start].lstrip()[0].isupper():
            break
        first = max(earliest, start - _REACH)
        before = range(start - 1, first - 1, -1)
        found = next((n for n in before if kinds[n] != Clause.BARE or (_is_capital(clauses[n]) and n == 0)), None)
        if found is not None and kinds[found] != Clause.TAGGERS:
            start = found
        elif has_subject:
            break
        elif found is None and first == earliest:
            return earliest
        else:
            if kinds[start] == Clause.LINKED and found != start - 1:
                return start - 1
            return start
    return start


def _end(clauses: Sequence[str], kinds: list[Clause], known: range, closed: bool) -> int:
    """On from what is known to be prose, to where a list of tags begins."""
    end = known.stop
    for number in range(known.stop, len(clauses)):
        if kinds[number] == Clause.TAGGERS or number - end > _REACH:
            return end
        if kinds[number] in _GRAMMAR or (kinds[number] == Clause.PHRASE and (closed or number - end < _TAGS_BEHIND)):
            end = number + 1
    if closed:
        return len(clauses)
    # A short description with tags behind it, as BLIP and a tagger write together.
    is_description = end - known.start == 1 and clauses[known.start].islower()
    if is_description or len(clauses) - end >= _TAGS_BEHIND:
        return end
    return len(clauses)


def _is_capital(clause: str) -> bool:
    return clause.lstrip()[:1].isupper()
