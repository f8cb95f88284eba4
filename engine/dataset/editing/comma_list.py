"""Tags and sentences in a piece of text, and that text with some of them changed and every other character kept."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

from ...captions.caption import BARS, clean, comma_pattern, has_full_stop
from ...captions.markers import blank_markers
from ...captions.sentences import SENTENCE_END, find_sentences, is_closed
from ...settings import DatasetSettings
from ..formats.reader import prompt_of
from .text_file import line_end_of
from .wildcards import find_wildcards


@lru_cache(1 << 15)  # a dataset has few distinct tags
def _text_of(written: str) -> str:
    return clean(blank_markers(written))


class CaptionEntry(NamedTuple):
    written: str  # with its escapes and its spacing
    place: int | None = None  # in the list that it was read from. None for a new one
    weight: float = 1.0
    is_sentence: bool = False

    @property
    def text(self) -> str:
        return _text_of(self.written)


class Sections(NamedTuple):
    """A YAML file has a main prompt and tags. A text file has a head and a tail only where it has bars."""

    head: list[CaptionEntry]
    tags: list[CaptionEntry]
    tail: list[CaptionEntry]


@lru_cache
def _separators(separator: str | None) -> re.Pattern[str]:
    return re.compile(rf"({comma_pattern(separator).pattern}|\r)")


class CommaList:
    def __init__(self, text: str, separator: str | None, keep_sentences: bool) -> None:
        self._separator = separator
        self.entries: list[CaptionEntry] = []
        self._gaps = [""]  # before each entry, and after the last
        as_written = text
        text = blank_markers(text)
        has_prose = keep_sentences and SENTENCE_END.search(text)
        done = 0
        for start, end in find_sentences(text, comma_pattern(separator)) if keep_sentences else ():
            self._add_tags(text[done:start], True)
            self.entries.append(CaptionEntry(text[start:end], len(self.entries), is_sentence=True))
            self._gaps.append("")
            done = end
        self._add_tags(text[done:], bool(has_prose))
        if "|" in text:
            self._join_wildcards(text)
        if text != as_written:
            self._restore_markers(as_written)

    def line_starts(self) -> list[int]:
        """Where each line after the first begins. A sentence or a wildcard may run over a line end."""
        starts = []
        offset = len(self._gaps[0])
        for entry, gap in zip(self.entries[:-1], self._gaps[1:-1], strict=True):
            offset += len(entry.written)
            if (line_end := max(gap.rfind("\n"), gap.rfind("\r"))) >= 0:
                starts.append(offset + line_end + 1)
            offset += len(gap)
        return starts

    def _restore_markers(self, text: str) -> None:
        """A captioner's markers belong to no tag, but stay in the file."""
        letters = iter(text)
        for place, gap in enumerate(self._gaps):
            self._gaps[place] = "".join(islice(letters, len(gap)))
            if place < len(self.entries):
                entry = self.entries[place]
                self.entries[place] = entry._replace(written="".join(islice(letters, len(entry.written))))

    def _join_wildcards(self, text: str) -> None:
        """A wildcard is one entry, whatever commas it holds."""
        inside = {offset for found in find_wildcards(text) for offset in range(found.start + 1, found.end)}
        entries: list[CaptionEntry] = []
        gaps = []
        offset = 0
        for gap, entry in zip(self._gaps, self.entries, strict=False):
            if offset in inside:
                last = entries[-1]
                is_sentence = last.is_sentence or entry.is_sentence
                entries[-1] = last._replace(written=last.written + gap + entry.written, is_sentence=is_sentence)
            else:
                gaps.append(gap)
                entries.append(entry._replace(place=len(entries)))
            offset += len(gap) + len(entry.written)
        self.entries = entries
        self._gaps = [*gaps, self._gaps[-1]]

    def _add_tags(self, text: str, has_prose: bool) -> None:
        entries = self.entries
        gaps = self._gaps
        first = len(entries)
        parts = _separators(self._separator).split(text)
        for piece, comma in zip(parts[::2], [*parts[1::2], ""], strict=True):
            tag = piece.strip()
            if clean(tag):
                before, _, after = piece.partition(tag)
                gaps[-1] += before
                entries.append(CaptionEntry(tag, len(entries)))
                gaps.append(after + comma)
            else:
                gaps[-1] += piece + comma
        if has_prose and len(entries) > first and has_full_stop(entries[-1].text):
            entries[-1] = entries[-1]._replace(written=entries[-1].written[:-1])
            gaps[-1] = "." + gaps[-1]

    def rewritten(self, wanted: Sequence[CaptionEntry]) -> str:
        """Those of `wanted` that have places must be in their order."""
        entries = list(self.entries)
        gaps = list(self._gaps)
        kept = {entry.place for entry in wanted}
        for place in reversed(range(len(entries))):
            if place not in kept:
                gaps[place : place + 2] = [_closed_gap(entries, gaps, place)]
                del entries[place]
        for place, entry in enumerate(wanted):
            if entry.place is None:
                self._open_gap(gaps, place, wanted)
        for place, (entry, following) in enumerate(pairwise(wanted), 1):
            if entry.is_sentence and not following.is_sentence and self._runs_on(wanted, gaps, place):
                gaps[place] = ". "
        return _joined(wanted, gaps) + gaps[-1]

    def _runs_on(self, entries: Sequence[CaptionEntry], gaps: list[str], place: int) -> bool:
        """Whether the prose before `place` needs a full stop, or the tags behind it would be read as part of it."""
        if is_closed(entries[place - 1].written) or "\n" in gaps[place]:
            return False
        end = len(_joined(entries[:place], gaps))
        sentences = find_sentences(_joined(entries, gaps) + gaps[-1], comma_pattern(self._separator))
        return any(sentence.start < end < sentence.end for sentence in sentences)

    def _open_gap(self, gaps: list[str], place: int, wanted: Sequence[CaptionEntry]) -> None:
        if len(gaps) == 1:
            gaps[:] = [" " if gaps[0].startswith(" ") else "", gaps[0]]
        elif place == 0:
            gaps.insert(1, self._gap_after(wanted[0]))
        elif place == len(gaps) - 1 or not wanted[place - 1].is_sentence:
            gaps.insert(place, self._gap_after(wanted[place - 1]))
        else:  # the sentence keeps the gap that follows it
            gaps.insert(place + 1, self._gap_after(wanted[place]))

    def _gap_after(self, entry: CaptionEntry) -> str:
        if entry.is_sentence and is_closed(entry.written):
            return " "
        comma = self._separator or ","
        usual = (gap for gap in self._gaps[1:-1] if gap.strip(" ") in (comma.strip(" "), "，"))
        return next(usual, comma if comma.endswith(" ") else f"{comma} ")


def _joined(entries: Sequence[CaptionEntry], gaps: list[str]) -> str:
    return "".join(gap + entry.written for gap, entry in zip(gaps, entries, strict=False))


def _closed_gap(entries: list[CaptionEntry], gaps: list[str], place: int) -> str:
    """What stays of the gaps around an entry that goes: a line end or a full stop rather than a comma."""
    before, after = gaps[place : place + 2]
    if place == 0 or entries[place - 1].is_sentence:
        after = after.removeprefix(".")
    if place == len(entries) - 1:
        if before.startswith(".") and not after.startswith("."):
            return "." + after
        return after
    ends_line = re.search(r"[\r\n]", after) or after.startswith(".")
    if place and ends_line and not re.search(r"[\r\n]", before):
        return after
    return before


class Line:
    def __init__(self, text: str, settings: DatasetSettings) -> None:
        separator = settings.caption_separator
        parts = text.split(BARS, 2) if separator != BARS else [text]
        self.has_head = len(parts) > 1
        self.lists = [CommaList(part, separator, settings.keep_sentences) for part in parts]
        found = [part.entries for part in self.lists]
        if self.has_head:
            self.sections = Sections(*[*found, []][:3])
        else:
            self.sections = Sections([], found[0], [])

    def rewritten(self, wanted: Sections) -> str:
        """Where it has no bars, the head and the tail join the tags."""
        if not self.has_head:
            return self.lists[0].rewritten([*wanted.head, *wanted.tags, *wanted.tail])
        if self.lists[2:]:
            sections = list(wanted)
        else:
            sections = [wanted.head, [*wanted.tags, *wanted.tail]]
        return BARS.join(part.rewritten(entries) for part, entries in zip(self.lists, sections, strict=True))


class TextCaption:
    """Training may draw any one line of a text file, so each is edited as a caption of its own."""

    def __init__(self, text: str, settings: DatasetSettings) -> None:
        self._prompt = text[: len(prompt_of(text.replace("\r", "\n")))]
        self.generation_settings = text[len(self._prompt) :]
        whole = Line(self._prompt, settings)
        self.has_head = whole.has_head
        self.sections = whole.sections  # of all its lines, read as one caption
        self.lines = [whole]
        if starts := _line_starts(self._prompt, whole, settings):
            cuts = pairwise([0, *starts, len(self._prompt)])
            self.lines = [Line(self._prompt[start:end], settings) for start, end in cuts]

    def with_lines(self, wanted: Sequence[Sections]) -> str:
        """One for each of its lines. A line that loses its last tag goes."""
        texts = [line.rewritten(sections) for line, sections in zip(self.lines, wanted, strict=True)]
        prompt = "".join([text for text in texts if text.strip()] or texts[-1:])
        if not self._prompt.endswith(("\n", "\r")):
            prompt = prompt.rstrip("\r\n")
        if prompt and self.generation_settings and not prompt.endswith(("\n", "\r")):
            prompt += line_end_of(self.generation_settings)
        return prompt + self.generation_settings


def entries_of(lines: Sequence[Sections]) -> list[CaptionEntry]:
    return [entry for sections in lines for section in sections for entry in section]


def _line_starts(text: str, whole: Line, settings: DatasetSettings) -> list[int]:
    if len(text.strip().splitlines()) < 2:
        return []
    if not whole.has_head:
        return whole.lists[0].line_starts()
    # Bars at the edge of a line show that a head, tags and an ending were spread over several.
    lines = map(str.strip, text.splitlines())
    if any(line.startswith(BARS) or line.endswith(BARS) for line in lines):
        return []
    as_commas = text.replace(BARS, ",,,")
    return CommaList(as_commas, settings.caption_separator, settings.keep_sentences).line_starts()


def as_one_tag(text: str, separator: str | None) -> str:
    if separator and separator.isspace():
        return text.replace(" ", "_")
    return text


def with_tags(entries: list[CaptionEntry], new: list[CaptionEntry]) -> list[CaptionEntry]:
    """They join the last list of tags, ahead of any sentences behind it."""
    end = max((place + 1 for place, entry in enumerate(entries) if not entry.is_sentence), default=len(entries))
    return [*entries[:end], *new, *entries[end:]]
