"""Changing the tags in a YAML file's text. Every other character stays, comments and quotes too."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from ...errors import TagloomError
from ...settings import DatasetSettings
from ..formats.yaml_captions import WEIGHT, open_yaml
from .comma_list import CaptionEntry, CommaList, Sections
from .text_file import line_end_of

_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null|[\d._e+-]+)$)\w[\w ()\\./'!?+-]*(?<! )", re.IGNORECASE)


class Splice(NamedTuple):
    start: int
    end: int
    text: str


class YamlCaption:
    has_head = True

    def __init__(self, path: str, text: str, settings: DatasetSettings) -> None:
        self._path = path
        self._text = text
        self._settings = settings
        self._line_end = line_end_of(text)
        self._line_spans = [found.span() for found in re.finditer(r"[^\r\n]*(\r\n|\r|\n|$)", text)]
        file = open_yaml(path, re.sub(r"\r\n?", "\n", text))
        file.mapping()  # refuses what composing would be unsafe on
        self._tidy_lines = file.text.split("\n")
        self._root: Any = next(
            (root for root in yaml.compose_all(file.text, yaml.CBaseLoader) if _is_mapping(root)), None
        )
        self._fields = _fields_of(self._root)
        self.keys = set(self._fields)
        self._main = CommaList(_value(self._fields.get("main_prompt")), None, settings.keep_sentences)
        tags = self._fields.get("tags")
        self._items = tags.value if isinstance(tags, yaml.SequenceNode) else None
        listed = _value(tags) if self._items is None else ""
        self._listed = CommaList(listed, settings.caption_separator, False)
        entries = self._listed.entries or [_entry(item, place) for place, item in enumerate(self._items or ())]
        self.sections = Sections(self._main.entries, entries, [])
        self.lines = [self]  # as a text caption has them

    def with_lines(self, wanted: Sequence[Sections]) -> str:
        return self.rewritten(wanted[0])

    def rewritten(self, wanted: Sections) -> str:
        splices = []
        if wanted.head != self.sections.head:
            splices.append(self._set_main(self._main.rewritten(wanted.head)))
        if wanted.tags != self.sections.tags:
            splices.append(self._set_tags(wanted.tags))
        text = _spliced(self._text, splices)
        with suppress(TagloomError):
            if not splices or _content(YamlCaption(self._path, text, self._settings).sections) == _content(wanted):
                return text
        raise TagloomError("its layout is too unusual to change safely", "Edit it in a text editor.", self._path)

    def _set_main(self, value: str) -> Splice:
        if node := self._fields.get("main_prompt"):
            return self._set_scalar(node, value)
        start = 0
        if self._root:
            start = self._line_spans[self._root.value[0][0].start_mark.line][0]
        return Splice(start, start, f"{self._indent()}main_prompt: {_scalar(value, commas=True)}{self._line_end}")

    def _set_tags(self, wanted: list[CaptionEntry]) -> Splice:
        node: Any = self._fields.get("tags")
        if self._items:
            return self._in_flow(wanted) if node.flow_style else self._in_block(wanted)
        if self._listed.entries and all(map(self._fits_a_string, wanted)):
            return self._set_scalar(node, self._listed.rewritten(wanted))
        if node and (_value(node) or node.start_mark.index < node.end_mark.index):
            return Splice(*self._span(node), f"[{', '.join(map(_flow_item, wanted))}]")
        items = "".join(self._line_end + self._block_item(f"{self._indent()}  - ", entry, True) for entry in wanted)
        if node:
            end = self._span(node)[1]
            return Splice(end, end, items)
        end = len(self._text.rstrip())
        if self._root:
            end = len(self._text[: self._line_after(self._span(self._root)[1])].rstrip("\r\n"))
        return Splice(end, end, f"{self._line_end if end else ''}{self._indent()}tags:{items}")

    def _fits_a_string(self, entry: CaptionEntry) -> bool:
        return entry.weight == 1 and len(CommaList(entry.written, self._settings.caption_separator, False).entries) == 1

    def _in_block(self, wanted: list[CaptionEntry]) -> Splice:
        """An item owns its lines. Comments and empty lines between items stay."""
        items = self._items or []
        spans = [(self._line_spans[item.start_mark.line][0], self._line_after(self._span(item)[1])) for item in items]
        dash = self._text[spans[0][0] : self._span(items[0])[0]]
        parts: list[str] = []
        passed = 0

        def pass_on(to: int) -> None:
            nonlocal passed
            parts.extend(self._text[spans[place - 1][1] : spans[place][0]] for place in range(max(passed, 1), to))
            passed = max(passed, to)

        for entry in wanted:
            if entry.place is None:
                lines = self._block_item(dash, entry, _is_mapping(items[0]))
            else:
                pass_on(entry.place + 1)
                lines = self._changed_item(entry, *spans[entry.place], len(dash))
            if not lines.endswith(("\n", "\r")):
                lines += self._line_end
            parts.append(lines)
        pass_on(len(items))
        text = "".join(parts)
        ends_line = self._text[: spans[-1][1]].endswith(("\n", "\r"))
        return Splice(spans[0][0], spans[-1][1], text if ends_line else text.removesuffix(self._line_end))

    def _in_flow(self, wanted: list[CaptionEntry]) -> Splice:
        spans = [self._span(item) for item in self._items or ()]
        text = ""
        for entry in wanted:
            if text:
                text += self._text[spans[entry.place - 1][1] : spans[entry.place][0]] if entry.place else ", "
            if entry.place is None:
                text += _flow_item(entry)
            else:
                text += self._changed_item(entry, *spans[entry.place], None)
        return Splice(spans[0][0], spans[-1][1], text)

    def _block_item(self, dash: str, entry: CaptionEntry, as_mapping: bool) -> str:
        if entry.weight != 1:
            return f"{dash}tag: {_scalar(entry.written)}{self._weight_line(len(dash), entry)}"
        return f"{dash}{'tag: ' if as_mapping else ''}{_scalar(entry.written)}"

    def _weight_line(self, indent: int, entry: CaptionEntry) -> str:
        return f"{self._line_end}{' ' * indent}weight: {weight_text(entry.weight)}"

    def _changed_item(self, entry: CaptionEntry, start: int, end: int, indent: int | None) -> str:
        """`indent` is that of its keys, unless it stands in a list in brackets."""
        assert self._items
        assert entry.place is not None
        item = self._items[entry.place]
        old = self.sections.tags[entry.place]
        fields = _fields_of(item)
        tag = fields.get("tag", item)
        splice = Splice(*self._span(tag), self._text[slice(*self._span(tag))])
        if entry.written != old.written:
            splice = self._set_scalar(tag, entry.written, commas=False)
        splices = []
        if entry.weight != old.weight and "weight" in fields:
            splices.append(self._set_scalar(fields["weight"], weight_text(entry.weight), is_number=True))
        elif entry.weight != old.weight:
            in_brackets = indent is None or getattr(item, "flow_style", False)
            if in_brackets:
                weight = f", weight: {weight_text(entry.weight)}"
            else:
                weight = self._weight_line(indent or 0, entry)
            if fields:
                form = "{}"
            elif in_brackets:
                form = "{{tag: {}}}"
            else:
                form = "tag: {}"
            splice = splice._replace(text=form.format(splice.text + weight))
        moved = (Splice(one.start - start, one.end - start, one.text) for one in (splice, *splices))
        return _spliced(self._text[start:end], list(moved))

    def _set_scalar(self, node: Any, value: str, commas: bool = True, is_number: bool = False) -> Splice:
        start, end = self._span(node)
        if node.style == '"':
            text = json.dumps(value, ensure_ascii=False)
        elif is_number:
            text = value
        else:
            if node.style == "'":
                text = _quoted(value)
            else:
                text = _scalar(value.strip(), commas and not self._root.flow_style)
        return Splice(start, end, text if start < end else f" {text}")

    def _indent(self) -> str:
        if not self._root:
            return ""
        key = self._root.value[0][0]
        return self._text[self._line_spans[key.start_mark.line][0] : self._span(key)[0]]

    def _span(self, node: Any) -> tuple[int, int]:
        last = node
        while not isinstance(last, yaml.ScalarNode) and not last.flow_style:  # a block's own end lies past its comments
            if _is_mapping(last):
                last = last.value[-1][1]
            else:
                last = last.value[-1]
        end = len(self._text[: self._offset(last.end_mark)].rstrip())
        start = self._offset(node.start_mark)
        return min(end, len(self._text) - len(self._text[start:].lstrip())), end

    def _offset(self, mark: Any) -> int:
        """Tidying changed only the spaces in a line, so its other characters can be counted."""
        start = end = len(self._text)
        if mark.line < len(self._line_spans):
            start, end = self._line_spans[mark.line]
        count = len("".join("".join(self._tidy_lines[mark.line : mark.line + 1])[: mark.column].split()))
        found = re.match(rf"(?:\s*\S){{{count}}}", self._text[start:end])
        return start + found.end() if found else start

    def _line_after(self, offset: int) -> int:
        return next(end for _, end in self._line_spans if end >= offset)


def weight_text(weight: float) -> str:
    return repr(float(weight)).removesuffix(".0")


def _is_mapping(node: Any) -> bool:
    return isinstance(node, yaml.MappingNode)


def _fields_of(node: Any) -> dict[str, Any]:
    if _is_mapping(node):
        return {key.value.lower(): value for key, value in node.value}
    return {}


def _value(node: Any) -> str:
    is_text = isinstance(node, yaml.ScalarNode) and (node.style or node.value not in ("null", "~"))
    return node.value if is_text else ""


def _entry(item: Any, place: int) -> CaptionEntry:
    fields = _fields_of(item)
    return CaptionEntry(_value(fields.get("tag", item)), place, WEIGHT.parse(_value(fields.get("weight")) or 1))


def _content(sections: Sections) -> tuple[str, list[tuple[str, float]]]:
    return "".join(entry.text for entry in sections.head).replace(" ", ""), [(e.text, e.weight) for e in sections.tags]


def _quoted(value: str) -> str:
    if "\n" not in value:
        return "'" + value.replace("'", "''") + "'"
    return json.dumps(value, ensure_ascii=False)


def _scalar(value: str, commas: bool = False) -> str:
    tested = value.replace(",", "x") if commas else value
    if _PLAIN.fullmatch(tested):
        return value
    return _quoted(value)


def _flow_item(entry: CaptionEntry) -> str:
    text = _scalar(entry.written)
    if entry.weight == 1:
        return text
    return f"{{tag: {text}, weight: {weight_text(entry.weight)}}}"


def _spliced(text: str, splices: Sequence[Splice]) -> str:
    for start, end, new in sorted(splices, key=lambda splice: splice[:2])[::-1]:
        text = text[:start] + new + text[end:]
    return text
