"""Putting a caption into a YAML file's text. Its other lines, comments too, stay as they are."""

import re
from contextlib import suppress
from typing import Any

import yaml

from ...captions.caption import Caption, clean
from ...errors import TagloomError
from ...yaml_text import Node
from ..formats.yaml_captions import open_yaml, read_yaml_layer

_CAPTION_KEYS = ("main_prompt", "tags")
_BETWEEN_KEYS = re.compile(r"\s*(#.*)?|```|\.\.\.")


def with_caption(path: str, text: str, caption: Caption) -> str:
    entries = open_yaml(path, text).mapping()
    lines = text.splitlines()
    starts = [(node.line or 1) - 1 for node in entries.values()]
    place, indent = (starts[0], re.match(r"\s*", lines[starts[0]])[0]) if starts else (len(lines), "")  # type: ignore[index]
    for key, start, end in reversed(list(zip(entries, starts, [*starts[1:], len(lines)], strict=False))):
        if key.lower() in _CAPTION_KEYS:
            while end > start + 1 and _BETWEEN_KEYS.fullmatch(lines[end - 1]):
                end -= 1
            del lines[(place := start) : end]
    if fields := _fields(caption, entries):
        dumped = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=10**9)
        lines[place:place] = [indent + line for line in dumped.splitlines()]
    changed = "\n".join(lines) + "\n"
    with suppress(TagloomError):
        read = read_yaml_layer(path, changed, None)[0].caption or Caption()
        if read[:3] == caption[:3] and _others(open_yaml(path, changed).mapping()) == _others(entries):
            return changed
    raise TagloomError("its layout is too unusual to change safely", "Edit it in a text editor.", path)


def _fields(caption: Caption, entries: dict[str, Node]) -> dict[str, Any]:
    """With whatever else the file says about each tag."""
    listed = [item for key, node in entries.items() if key.lower() == "tags" for item in _plain(node)]
    lowered = [{key.lower(): value for key, value in item.items()} for item in listed if isinstance(item, dict)]
    extras = {clean(item.pop("tag")): item for item in lowered}
    tags = []
    for tag, weight in zip(caption.tags, caption.weights, strict=True):
        others = {key: value for key, value in extras.get(tag, {}).items() if key != "weight"}
        tags.append(
            {"tag": tag} | ({} if weight == 1 else {"weight": int(weight) if weight % 1 == 0 else weight}) | others
        )
    return {key: value for key, value in zip(_CAPTION_KEYS, (caption.main, tags), strict=True) if value}


def _others(entries: dict[str, Node]) -> dict[str, Any]:
    return {key: _plain(node) for key, node in entries.items() if key.lower() not in _CAPTION_KEYS}


def _plain(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: _plain(item) for key, item in node.value.items()}
    return list(map(_plain, node.value)) if isinstance(node.value, list) else node.value
