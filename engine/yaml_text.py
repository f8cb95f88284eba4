"""YAML in which every value stays the text that was typed (`no`, `16:9`, `1e-4`) and knows its line."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from .errors import TagloomError

_MAX_DEPTH = 16
_QUOTES = "'\""
_EMPTY = ("null", "~")  # as programs write "nothing"


class Node(NamedTuple):
    value: "str | list[Node] | dict[str, Node]"
    line: int | None  # from 1


def as_node(value: Any, line: int | None = None, depth: int = 0) -> Node:
    """Parsed JSON in the same form, so that one reader serves both."""
    if depth > _MAX_DEPTH:
        raise TagloomError("nested too deeply", "Flatten it.")
    if isinstance(value, dict):
        return Node({key: as_node(item, line, depth + 1) for key, item in value.items()}, line)
    if isinstance(value, list):
        return Node([as_node(item, line, depth + 1) for item in value], line)
    return Node("" if value is None else str(value), line)


def as_plain(node: Node) -> Any:
    """Lists, mappings and text."""
    if isinstance(node.value, dict):
        return {key: as_plain(item) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return list(map(as_plain, node.value))
    return node.value


def read_yaml(path: str, text: str) -> dict[str, Any]:
    return as_plain(Node(YamlFile(path, tidy(text)).mapping(), None))


def tidy(text: str) -> str:
    """YAML as it was meant, after a copy from a web page or a chat, or an editor that indents with tabs."""
    text = re.sub(r"(?m)^```\w*$", "", text) if "```" in text else text
    return text.replace("\xa0", " ").expandtabs(2)


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


class YamlFile:
    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.text = text

    def mapping(self) -> dict[str, Node]:
        """The file's keys. An empty file has none."""
        # Events rather than yaml.load: that expands aliases and recurses without a bound.
        events = yaml.parse(self.text, yaml.CBaseLoader)
        try:
            roots = [self._node(next(events), events, 0) for e in events if type(e) is yaml.DocumentStartEvent]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else None
            raise self.misread(line, str(error.problem)[:80]) from None
        except yaml.YAMLError:
            raise self.error(None, "holds a control character", "Remove it.") from None
        roots = [root for root in roots if root.value]
        if len(roots) > 1:
            raise self.error(roots[1].line, "a second YAML document starts here", "Remove the --- above it.")
        if not roots:
            return {}
        if not isinstance(roots[0].value, dict):
            raise self.error(roots[0].line, "expected lines of the form 'key: value'", "Add the key, and a space.")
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
            raise self.error(node.line, error.problem.cause, error.problem.remedy) from None

    def source(self, line: int | None) -> str:
        if line:
            return "".join(self.text.split("\n")[line - 1 : line])[:200]
        return ""

    def error(self, line: int | None, cause: str, remedy: str) -> TagloomError:
        return TagloomError(cause, remedy, self.path, line)

    def misread(self, line: int | None, cause: str) -> TagloomError:
        """An error for text that YAML takes for syntax. It shows the line as it should be written."""
        parts = re.fullmatch(r" *(- +tag: +|\w+: +|- +(?!tag:))([^\s'\"].*)", self.source(line))
        if not parts:
            return self.error(line, cause, "Check its quotes, and indent with spaces like the lines around it.")
        key = parts[1]
        text = parts[2].strip()
        if key.lower().startswith("tags:") and text.startswith("[") and text.endswith("]"):
            items = (item.strip() for item in text[1:-1].split(","))
            quoted_items = (item if item[0] in _QUOTES else _quoted(item) for item in items if item)
            quoted = f"[{', '.join(quoted_items)}]"
        else:
            quoted = _quoted(text)
        return self.error(line, cause, f"Check the indentation, and put text in quotes: {key}{quoted}")

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Node:
        line = event.start_mark.line + 1
        kind = type(event)
        if event.anchor or event.tag:
            raise self.misread(line, "YAML aliases and types (*, &, !) are not read")
        if kind is yaml.ScalarEvent:
            is_empty = event.value in _EMPTY and not event.style
            return Node("" if is_empty else event.value, line)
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
                raise self.error(key.line, f"'{name}' is set twice", "Keep one.")
            entries[name] = value if value.line == key.line else Node(value.value, key.line)
        return Node(entries, line)
