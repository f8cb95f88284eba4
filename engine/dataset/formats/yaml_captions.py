"""EveryDream2's YAML caption format."""

import re

from ...captions.caption import Caption, check_tag_count, clean, split_tags
from ...captions.markers import blank_markers
from ...errors import Problem, blaming, suggestion
from ...settings import Setting
from ...yaml_text import Node, YamlFile, tidy
from .layers import OPTIONS, Layer

WEIGHT = Setting("weight", float, 1.0, "How early a tag tends to come.")
_KEYS = ("main_prompt", "tags", *OPTIONS)
# The widely copied example of the format has lost the indentation of its `weight:` lines.
_LOOSE_WEIGHT = re.compile(r"^( *- +)(tag:.*\n(?: *\n)*) *(?=weight:)", re.MULTILINE)


def read_yaml_layer(path: str, text: str, separator: str | None) -> tuple[Layer, list[Problem]]:
    """With its warnings."""
    return read_layer(file := open_yaml(path, text), file.mapping(), separator)


def open_yaml(path: str, text: str) -> YamlFile:

    def indented(found: re.Match[str]) -> str:
        return found[1] + found[2] + " " * len(found[1])

    return YamlFile(path, _LOOSE_WEIGHT.sub(indented, tidy(text)))


def read_layer(file: YamlFile, entries: dict[str, Node], separator: str | None) -> tuple[Layer, list[Problem]]:
    main = ""
    tags = []
    options = {}
    warnings: list[Problem] = []
    for key, node in entries.items():
        name = key.lower()
        if name == "main_prompt":
            main = clean(blank_markers(file.scalar(key, node)))
            if not main and re.search(r": +#\S", file.source(node.line)):
                raise file.misread(node.line, "YAML reads this prompt as a comment")
        elif name == "tags":
            tags = _tags(file, node, separator, warnings)
        elif name in OPTIONS:
            if node.value:
                options[name] = file.parse(key, node, OPTIONS[name].parse)
        elif name == "weight":
            raise file.error(node.line, "this weight belongs to no tag", "Put it under a line '- tag: your tag'.")
        elif name == "rating":
            remedy = "To train an image less often, give it a multiply below 1."
            warnings.append(Problem("rating is not used", remedy, file.path, node.line, "unused_key"))
        else:
            warnings.append(_unknown(file, key, node, _KEYS))
    caption = Caption(main, tuple(tag for tag, _ in tags), tuple(weight for _, weight in tags))
    return Layer(caption if main or tags else None, options), warnings


def _unknown(file: YamlFile, key: str, node: Node, known: tuple[str, ...]) -> Problem:
    return Problem(
        f"unknown key '{key}' is ignored", suggestion(key.lower(), known), file.path, node.line, "unknown_key"
    )


def _tags(file: YamlFile, node: Node, separator: str | None, warnings: list[Problem]) -> list[tuple[str, float]]:
    if isinstance(node.value, dict):
        raise file.error(node.line, "tags is a list", "Start each tag's line with '- tag: '.")
    if isinstance(node.value, str):
        tags = [(tag, 1.0) for tag in split_tags(blank_markers(node.value), separator)]
    else:
        listed = (_tag(file, item, warnings) for item in node.value)
        tags = [(text, weight) for text, weight in listed if text]
    with blaming(file.path, node.line):
        check_tag_count(len(tags))
    return tags


def _tag(file: YamlFile, item: Node, warnings: list[Problem]) -> tuple[str, float]:
    text = None
    weight = 1.0
    for key, node in item.value.items() if isinstance(item.value, dict) else [("tag", item)]:
        if key.lower() == "tag":
            if not (text := clean(file.scalar(key, node))):
                raise file.misread(node.line, "YAML reads this tag as empty")
        elif key.lower() != "weight":
            warnings.append(_unknown(file, key, node, ("tag", "weight")))
        elif node.value:
            weight = file.parse(key, node, WEIGHT.parse)
    if text is None:
        raise file.misread(item.line, "this entry has no 'tag:'")
    return clean(blank_markers(text)), weight
