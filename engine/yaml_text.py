"""YAML in which every value stays the text that was typed (`no`, `16:9`, `1e-4`) and knows its line."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from .errors import TagloomError

_MAX_DEPTH = 16


class Node(NamedTuple):
    value: "str | list[Node] | dict[str, Node]"
    line: int  # from 0


class YamlFile:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text

    def mapping(self) -> dict[str, Node]:
        """The file's keys. An empty file has none."""
        # Events rather than yaml.load: that expands aliases and recurses without a bound.
        events = yaml.parse(self.text, yaml.CBaseLoader)
        try:
            roots = [self._node(next(events), events, 0) for e in events if type(e) is yaml.DocumentStartEvent]
        except yaml.MarkedYAMLError as error:
            raise self.misread(error.problem_mark.line if error.problem_mark else 0, str(error.problem)[:80]) from None
        except yaml.YAMLError:
            raise TagloomError(f"{self.path}: holds a control character. Remove it.") from None
        roots = [root for root in roots if root.value]
        if len(roots) > 1:
            raise self.error(roots[1].line, "a second YAML document starts here. Remove the --- above it.")
        if not roots:
            return {}
        if not isinstance(roots[0].value, dict):
            raise self.error(roots[0].line, "expected lines of the form 'key: value'. Add the key, and a space.")
        return roots[0].value

    def scalar(self, key: str, node: Node) -> str:
        if not isinstance(node.value, str):
            raise self.misread(node.line, f"{key} takes one value")
        return node.value

    def parse(self, key: str, node: Node, convert: Callable[[str], Any]) -> Any:
        text = self.scalar(key, node)
        try:
            return convert(text)
        except TagloomError as error:
            raise self.error(node.line, str(error)) from None

    def source(self, line: int) -> str:
        return "".join(self.text.split("\n")[line : line + 1])[:200]

    def error(self, line: int, message: str) -> TagloomError:
        return TagloomError(f"{self.path}, line {line + 1}: {message}")

    def misread(self, line: int, problem: str) -> TagloomError:
        """An error for text that YAML takes for syntax. It shows the line as it should be written."""
        parts = re.fullmatch(r" *(- +tag: +|\w+: +|- +(?!tag:))([^\s'\"].*)", self.source(line))
        if not parts:
            return self.error(line, f"{problem}. Check its quotes, and indent with spaces like the lines around it.")
        quoted = parts[1] + "'" + parts[2].strip().replace("'", "''") + "'"
        return self.error(line, f"{problem}. Check the indentation, and put text in quotes: {quoted}")

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Node:
        line, kind = event.start_mark.line, type(event)
        if event.anchor or event.tag:
            raise self.misread(line, "YAML aliases and types (*, &, !) are not read")
        if kind is yaml.ScalarEvent:
            return Node(event.value, line)
        if depth > _MAX_DEPTH:
            raise self.misread(line, "nested too deeply")
        children = []
        while not isinstance(child := next(events), yaml.CollectionEndEvent):
            children.append(self._node(child, events, depth + 1))
        if kind is yaml.SequenceStartEvent:
            return Node(children, line)
        entries: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            name = self.scalar("a key", key)
            if name in entries:
                raise self.error(key.line, f"'{name}' is set twice. Keep one.")
            entries[name] = Node(value.value, key.line)
        return Node(entries, line)
