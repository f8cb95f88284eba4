"""Telling from a caption before and after which of its tags stayed, changed, moved or came."""

from difflib import SequenceMatcher
from itertools import takewhile

from .comma_list import CaptionEntry, Sections, entries_of, with_tags


def placed(old: list[CaptionEntry], new: list[CaptionEntry]) -> list[CaptionEntry]:
    """Each of `new` with the place of the entry that it is, or that it replaces."""
    found = list(new)
    matcher = SequenceMatcher(None, [entry.text for entry in old], [entry.text for entry in new], autojunk=False)
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        places = iter(range(new_start, new_end))
        for before in old[old_start:old_end]:
            place = next((place for place in places if new[place].is_sentence == before.is_sentence), None)
            if place is not None:
                if before.text == new[place].text:
                    written = before.written
                else:
                    written = new[place].written
                found[place] = new[place]._replace(written=written, place=before.place)
    return found


def spread_over_lines(lines: list[Sections], wanted: list[CaptionEntry]) -> list[Sections]:
    """`wanted` is for all lines read as one. A tag changes or goes wherever it is, and a new one joins every line."""
    old = [entry._replace(place=place) for place, entry in enumerate(_once_each(entries_of(lines)))]
    wanted = _once_each(wanted)
    old_texts = {entry.text for entry in old}
    becomes = {entry.text: entry for entry in wanted if entry.text in old_texts}
    for entry in placed(old, wanted):
        if entry.place is not None and entry.text not in old_texts:
            becomes.setdefault(old[entry.place].text, entry._replace(place=None))
    staying = [becomes[entry.text].text for entry in old if entry.text in becomes]
    leading = list(takewhile(lambda entry: entry.text not in staying, wanted))
    added = [entry for entry in wanted[len(leading) :] if entry.text not in staying]
    order = [entry.text for entry in wanted if entry.text in staying]

    def edited(section: list[CaptionEntry]) -> list[CaptionEntry]:
        entries = [becomes[entry.text] for entry in section if entry.text in becomes]
        if order != staying:
            entries.sort(key=lambda entry: order.index(entry.text))
        spellings = {entry.text: entry.written for entry in section}
        return placed(section, [e._replace(written=spellings.get(e.text, e.written)) for e in entries])

    spread = [Sections._make(map(edited, line)) for line in lines]
    if wanted and not leading and wanted[0].text not in {entry.text for entry in entries_of(spread[:1])}:
        spread[0].head.insert(0, wanted[0])  # the first line gives the main prompt
    return [Sections([*leading, *head], with_tags(tags, added), tail) for head, tags, tail in spread]


def _once_each(entries: list[CaptionEntry]) -> list[CaptionEntry]:
    return list({entry.text: entry for entry in entries}.values())
