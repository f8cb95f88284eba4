"""Files that list images with their captions: those of Hugging Face, EveryDream2, kohya and diffusion-pipe."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import Problem, TagloomError
from ...files import MAX_TEXT_BYTES
from ...yaml_text import Node, YamlFile, as_node
from ..images.loading import COMMON_SUFFIXES
from .layers import OPTIONS, Layer, own
from .reader import TEXT, YAML, Reader
from .yaml_captions import read_layer

MAX_LIST_BYTES = 500_000_000
_IMAGE_KEYS = ("file_name", "filename", "image", "image_path")
_TEXT_KEYS = ("text", "caption", "prompt")
_SPREADSHEET_ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|ERROR!|DIV/0!)|Err:\d{3}")

Record = tuple[int | None, Any]  # its line, where that is known, and its content


class Row(NamedTuple):
    image: str
    layers: list[Layer]


class _Choices(list[str]):
    """Captions of which each draw takes one."""


def read_list(reader: Reader, path: str, text: str) -> None:
    """A list as the whole dataset: only its images count."""
    for row in _rows(reader, path, _records(path, text), reader.errors):
        with reader.collecting(row.image):
            folder, image = os.path.split(row.image)
            captioned = any(layer.caption for layer in row.layers)
            if captioned:
                layers = row.layers
            else:
                layers = [*row.layers, *reader.sidecars(reader.disk.listing(folder), image)]
            reader.examples.append(reader.listed(row.image, layers, []))


def read_rows(reader: Reader, path: str, missing: list[Problem], starts: Sequence[str] = ()) -> list[Row]:
    """Rows that name no existing image go to `missing`. Paths start at one of `starts`, else beside the list."""
    return _rows(reader, path, _records(path, reader.text(path, MAX_LIST_BYTES)), missing, starts)


def read_caption_table(reader: Reader, path: str) -> list[Row]:
    """diffusion-pipe's captions.json. Other programs use that name for other things, which stay unread."""
    records = _records(path, reader.text(path, MAX_LIST_BYTES))
    named = (record for record in records if isinstance(record[1], dict) and record[1].keys() & _IMAGE_KEYS)
    rows = _rows(reader, path, named, reader.remarks)
    if not rows:
        reader.read_files.remove(path)
    return rows


def _records(path: str, text: str) -> Iterator[Record]:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".csv", ".tsv"):
        return _csv(path, text)
    return _json(path, text, suffix == ".jsonl")


def _rows(
    reader: Reader, path: str, records: Iterator[Record], missing: list[Problem], starts: Sequence[str] = ()
) -> list[Row]:
    rows = []
    folders = list(starts) or path_starts(path)
    for line, record in records:
        with reader.collecting(path, line):
            fields = {}
            if isinstance(record, dict):
                fields = {_key(key): value for key, value in record.items()}
            name = next((fields[key] for key in _IMAGE_KEYS if fields.get(key)), None)
            if not isinstance(name, str):
                raise TagloomError(f"the entry {str(record)[:60]} names no image", "Give it a file_name.")
            if image := locate(reader, name, folders, ("", *COMMON_SUFFIXES)):
                rows.append(Row(image, _layers(reader, path, line, fields)))
            else:
                remedy = "Correct the name, or remove the entry."
                missing.append(Problem(f"the image '{name[:200]}' is not there", remedy, path, line, "orphan"))
    return rows


def path_starts(file: str) -> list[str]:
    """Where a relative path in this file may start: beside it, or in the working folder as in other trainers."""
    return [os.path.dirname(file), os.getcwd()]


def full_path(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name.strip().replace("\\", "/")))


def locate(reader: Reader, name: str, folders: list[str], suffixes: tuple[str, ...] = ("",)) -> str | None:
    """The file as it is spelt on disk. kohya's metadata leaves out the suffix."""
    for start in folders:
        folder, file = os.path.split(full_path(start, name))
        with suppress(TagloomError):
            if found := reader.disk.listing(folder).find(file, suffixes):
                return found[0]
    return None


def _key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _layers(reader: Reader, path: str, line: int | None, fields: dict[str, Any]) -> list[Layer]:
    text: Any = next((fields[key] for key in _TEXT_KEYS if fields.get(key) is not None), None)
    is_yaml = isinstance(text, dict)
    entries = {key: value for key, value in fields.items() if key in ("main_prompt", "tags", "rating", *OPTIONS)}
    entries |= text if is_yaml else {}
    layers = []
    if isinstance(entries.get("tags"), str) and "main_prompt" not in entries and not is_yaml:  # kohya's plain text
        comma = reader.separator or ", "
        tags = entries["tags"].replace("\n", comma)
        text = "\n".join(comma.join(filter(None, (one, tags))) for one in _lines(text).split("\n"))
        del entries["tags"]
    if entries:
        nodes: dict[str, Node] = {key: as_node(value, line) for key, value in entries.items()}
        layer, warnings = read_layer(YamlFile(path, ""), nodes, reader.separator)
        reader.warnings += warnings
        layers.append(own(layer))
    if isinstance(text, _Choices):
        layers.append(Layer(None, {"one_line": True}))
    if text is not None and not is_yaml:
        layers.append(_text_layer(reader, path, line, _lines(text)))
    elif "file_name" in fields and not any(layer.caption for layer in layers):
        raise TagloomError("this entry has no caption", "Put the caption in a field or column named text.")
    return layers


def _lines(text: Any) -> str:
    """Several captions for one image count as the lines of one caption file."""
    if isinstance(text, list):
        return "\n".join(map(str, text))
    return "" if text is None else str(text)


def _text_layer(reader: Reader, path: str, line: int | None, text: str) -> Layer:
    if len(text) > MAX_TEXT_BYTES:
        raise TagloomError("this caption is larger than 1 MB", "Shorten it.")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise TagloomError(f"a spreadsheet has replaced this caption with {text}", "Write it again, in a text cell.")
    if text.lower().endswith(TEXT + YAML) and path.lower().endswith(".json"):  # EveryDream2 names a caption file
        if not (file := locate(reader, text, path_starts(path))):
            raise TagloomError(f"the caption file '{text[:200]}' is not there", "Correct the name.")
        is_yaml = file.lower().endswith(YAML)
        if is_yaml:
            return own(reader.yaml_layer(file))
        return reader.text_layer(file, reader.text(file))
    return reader.text_layer(path, text.replace("\r", "\n"), line)


def parse_json(path: str, text: str, line: int | None = None, numbers_as_text: bool = True) -> Any:
    try:
        if numbers_as_text:
            return json.loads(text, parse_int=str, parse_float=str)
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        remedy = "Check its commas and quotes. A backslash is written twice."
        cause = f"not valid JSON ({getattr(error, 'msg', 'nested too deeply')})"
        raise TagloomError(cause, remedy, path, line or getattr(error, "lineno", None)) from None


def _json(path: str, text: str, by_line: bool) -> Iterator[Record]:
    if by_line and not text.lstrip().startswith("["):
        yield from ((line, parse_json(path, row, line)) for line, row in enumerate(text.split("\n"), 1) if row.strip())
    elif isinstance(content := parse_json(path, text), dict):
        yield from ((None, _entry(image, value)) for image, value in content.items())
    else:
        yield from ((None, entry) for entry in (content if isinstance(content, list) else [content]))


def _entry(image: str, value: Any) -> Any:
    """kohya gives each image its fields, and diffusion-pipe its captions."""
    if isinstance(value, dict):
        return {"image": image, **value}
    if isinstance(value, list) and all(isinstance(text, str) for text in value):
        return {"image": image, "caption": _Choices(" ".join(text.splitlines()) for text in value)}
    if isinstance(value, str):
        return {"image": image, "caption": value}
    return image


def _csv(path: str, text: str) -> Iterator[Record]:
    rows, header = _after_header(path, text)
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error("more cells than the header has")
            if any(cell.strip() for cell in cells) and [_key(cell) for cell in cells] != header:
                yield rows.line_num, dict(zip(header, [*cells, *[""] * len(header)], strict=False))
    except csv.Error as error:
        remedy = "Put each caption in double quotes, and write a quote inside it twice."
        raise TagloomError(f"not valid CSV ({error})", remedy, path, rows.line_num) from None


def _after_header(path: str, text: str) -> tuple[Any, list[str]]:
    """The header tells the delimiter. Spreadsheets may put a title above it."""
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            for _, cells in zip(range(20), rows, strict=False):
                header = [_key(cell) for cell in cells]
                if len(header) > 1 and set(header) & set(_IMAGE_KEYS):
                    while not header[-1]:
                        header.pop()
                    return rows, header
    raise TagloomError("no header row", "Start it with the line: file_name,text", path)
