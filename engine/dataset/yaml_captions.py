"""EveryDream2's YAML caption format."""

import re
from pathlib import Path

from ..captions.caption import Caption, check_tag_count, clean, split_tags
from ..errors import TagloomError, suggestion
from ..settings import Setting
from ..yaml_text import Node, YamlFile
from .layers import OPTIONS, Layer

_WEIGHT = Setting("weight", float, 1.0, "How early a tag tends to come.")
_KEYS = ("main_prompt", "tags", *OPTIONS)
# The widely copied example of the format has lost the indentation of its `weight:` lines.
_LOOSE_WEIGHT = re.compile(r"^( *- +)(tag:.*\n(?:[ \t]*\n)*)[ \t]*(?=weight:)", re.MULTILINE)


def read_yaml_layer(path: Path, text: str, separator: str | None, warnings: list[str]) -> Layer:
    file = YamlFile(path, _LOOSE_WEIGHT.sub(lambda found: found[1] + found[2] + " " * len(found[1]), text))
    main, tags, options = "", [], {}
    for key, node in file.mapping().items():
        name = key.lower()
        if name == "main_prompt":
            main = clean(file.scalar(key, node))
            if not main and re.search(r": +#\S", file.source(node.line)):
                raise file.misread(node.line, "YAML reads this prompt as a comment")
        elif name == "tags":
            tags = _tags(file, node, separator, warnings)
        elif name in OPTIONS:
            if node.value:
                options[name] = file.parse(key, node, OPTIONS[name].parse)
        elif name == "weight":
            raise file.error(node.line, "this weight belongs to no tag. Put it under a line '- tag: your tag'.")
        else:
            warnings.append(str(file.error(node.line, f"unknown key '{key}' is ignored. {suggestion(name, _KEYS)}")))
    caption = Caption(main, tuple(tag for tag, _ in tags), tuple(weight for _, weight in tags))
    return Layer(caption if main or tags else None, options)


def _tags(file: YamlFile, node: Node, separator: str | None, warnings: list[str]) -> list[tuple[str, float]]:
    if isinstance(node.value, dict):
        raise file.error(node.line, "tags is a list. Start each tag's line with '- tag: '.")
    if isinstance(node.value, str):
        tags = [(tag, 1.0) for tag in split_tags(node.value, separator)]
    else:
        tags = [_tag(file, item, warnings) for item in node.value]
    try:
        check_tag_count(len(tags))
    except TagloomError as error:
        raise file.error(node.line, str(error)) from None
    return tags


def _tag(file: YamlFile, item: Node, warnings: list[str]) -> tuple[str, float]:
    entries = item.value if isinstance(item.value, dict) else {"tag": item}
    if "tag" not in entries:
        raise file.misread(item.line, "this entry has no 'tag:'")
    text = clean(file.scalar("tag", entries["tag"]))
    if not text:
        raise file.misread(entries["tag"].line, "YAML reads this tag as empty")
    weight = 1.0
    for key, node in entries.items():
        if key.lower() == "weight":
            weight = file.parse(key, node, _WEIGHT.parse)
        elif key != "tag":
            warnings.append(
                str(file.error(node.line, f"unknown key '{key}' is ignored. {suggestion(key, ['weight'])}"))
            )
    return text, weight
