"""kohya's TOML and the list files."""

import json
from collections import Counter

import pytest
from kit import IMAGE, write

from tagloom.engine.dataset.formats.reading import read_dataset
from tagloom.engine.settings import DatasetSettings

PICTURES = {"s/a.png": IMAGE, "s/b.jpg": IMAGE}
EXPECTED = {"s/a.png": 'café, "x"; y', "s/b.jpg": "two"}
ROWS = [{"file_name": "s\\a.png", "text": 'café, "x"; y'}, {"file_name": "./s/B.JPG", "text": "two", "id": 1}]
LISTS = {
    "jsonl": ("metadata.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS) + "\n\n"),
    "csv": ("metadata.csv", 'file_name,text\ns/a.png,"café, ""x""; y"\ns/b.jpg,two\n'),
    "excel": ("Metadata.CSV", 'sep=;\nMy set;;\n\nText;File Name;\n"café, ""x""; y";s\\a.png;\n;;\ntwo; s/b.jpg ;\n'),
    "tabs": ("metadata.csv", 'file_name\tcaption\ns/a.png\tcafé, "x"; y\ns/b.jpg\ttwo'),
    "kohya": ("meta.json", json.dumps({"s/a": {"caption": "café", "tags": '"x"; y'}, "s/b.jpg": {"tags": "two"}})),
    "everydream": (
        "list.json",
        json.dumps(
            [
                {"image": "s/a.png", "caption": {"main_prompt": "café", "tags": [{"tag": '"x"; y', "weight": 2}]}},
                {"image": "s/b.jpg", "caption": "two"},
            ]
        ),
    ),
}


def captions(result):
    assert result.code == 0, result.err
    return {record["image"]: record["caption"] for record in result.records}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("kind", LISTS)
def test_lists_as_people_save_them(tagloom, tmp_path, kind, encoding):
    name, text = LISTS[kind]
    write(tmp_path, PICTURES | {name: {"text": text.replace("\n", "\r\n"), "encoding": encoding}})
    assert captions(tagloom("captions", tmp_path / name, "--json")) == EXPECTED
    if name.lower().startswith("metadata"):
        assert captions(tagloom("captions", tmp_path, "--json")) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("m.csv", "file_name,text\ns/a.png,a cat, a hat", ["line 2", "double quotes"]),
        ("m.csv", 'file_name,text\ns/a.png,"a cat\ns/b.jpg,a hat', ["double quotes"]),
        ("m.csv", "s/a.png,a cat", ["file_name,text"]),
        ("m.csv", "file_name,label\ns/a.png,a cat", ["column named text"]),
        ("m.csv", "file_name,text\ns/a.png,#NAME?", ["line 2", "spreadsheet"]),
        ("m.csv", "file_name,text\ns/c.png,a cat", ["line 2", "s/c.png"]),
        ("m.jsonl", '{"file_name": "s/a.png", "text": "a"}\n{"file_name": "s\\a.png"}', ["line 2", "backslash"]),
        ("m.jsonl", '{"file_name": "s/a.png", "text": "\\ud800"}', ["garbled"]),
        ("m.json", "[" * 100_000, ["nested"]),
        ("m.json", "[1]", ["names no image"]),
        ("m.json", '[{"image": "s/a.png", "multiply": -1}]', ["multiply"]),
        ("m.json", '[{"image": "s/a.png", "caption": "s/a.yaml"}]', ["s/a.yaml"]),
        ("d.toml", '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "C:\\pictures"', ["single quotes"]),
        ("d.toml", '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "D:\\train"', ["not there", "single quotes"]),
        ("d.toml", "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 's'\nnum_repeats = -1", ["num_repeats"]),
        ("d.toml", "learning_rate = 1e-4", ["[[datasets]]"]),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_an_ambiguous_file_gets_a_message_that_names_the_cause(tagloom, tmp_path, name, text, words):
    result = tagloom("captions", write(tmp_path, PICTURES | {name: text}) / name, "--json")
    assert (result.code, result.out) == (1, "")
    for word in [name, *words]:
        assert word in result.err


def test_everydreams_list_takes_options_caption_files_and_one_image_twice(tagloom, tmp_path):
    entries = [
        {"image": str(tmp_path / "s" / "a.png"), "caption": "words.txt", "multiply": 2, "rating": 3},
        {"image": "s/a.png", "caption": "again"},
        {"image": "s/b.jpg"},
    ]
    write(tmp_path, PICTURES | {"list.json": json.dumps(entries), "words.txt": "filed", "s/b.txt": "beside"})
    result = tagloom("captions", tmp_path / "list.json", "--json")
    drawn = [(record["repeat"], record["caption"]) for record in result.records]
    assert drawn == [(0, "filed"), (1, "filed"), (2, "again"), (0, "beside")]
    assert "rating is not used" in result.err


TOML = """
[general]
shuffle_caption = true
keep_tokens = 2
caption_extension = ".tags"
enable_bucket = true

[[datasets]]
resolution = 768
  [[datasets.subsets]]
  image_dir = 'pictures\\5_ignored'
  num_repeats = 3
  class_tokens = "ohwx dog"
  flip_aug = true
  color_aug = true
  [[datasets.subsets]]
  image_dir = "reg"
  is_reg = true
  class_tokens = "dog"

[[datasets]]
  [[datasets.subsets]]
  image_dir = "s"
  metadata_file = "meta.json"
  shuffle_caption = false
  caption_prefix = "best, a"
  caption_suffix = ", end"
  caption_tag_dropout_rate = 0.0
"""


def test_a_kohya_toml(tagloom, tmp_path):
    files = {f"pictures/5_ignored/{name}": IMAGE for name in ("a.png", "b.png", "below/unread.png")}
    files |= {"pictures/5_ignored/a.tags": "m, k, x, y", "pictures/5_ignored/a.txt": "unread", "d.toml": TOML}
    files |= {"reg/1.png": IMAGE, "reg/2.png": IMAGE, "s/a.png": IMAGE, "meta.json": '{"a": {"caption": "cat, hat"}}'}
    result = tagloom("captions", write(tmp_path, files) / "d.toml", "--json", "--epochs", 10, "--trigger", "t")
    assert {record["caption"] for record in result.records} == {
        "t, m, k, x, y",
        "t, m, k, y, x",
        "t, ohwx dog",
        "dog",
        "t, best, a cat, hat, end",
    }
    draws = Counter(record["image"].rpartition("/")[0] for record in result.records)
    assert draws == {"pictures/5_ignored": 60, "reg": 60, "s": 10}
    assert [key for key in ("resolution", "color_aug", "enable_bucket", "flip_aug") if key in result.err] == [
        "resolution",
        "color_aug",
    ]
    assert [example.flip_p for example in read_dataset(DatasetSettings(tmp_path / "d.toml")).examples] == [
        0.5,
        0.5,
        None,
        None,
        None,
    ]


def test_only_the_top_two_folders_names_give_repeats(tagloom, tmp_path):
    files = dict.fromkeys(["a.png", "3_cat/b.png", "3_cat/7_deep/c.png", "x/7_deep/d.png", "4_dog/e.png"], IMAGE)
    folder = write(tmp_path / "2_top", files | {"4_dog/multiply.txt": "1"})
    drawn = Counter(
        (record["image"][-5], record["caption"]) for record in tagloom("captions", folder, "--json").records
    )
    assert drawn == {("a", "top"): 2, ("b", "cat"): 3, ("c", "cat"): 3, ("d", "top"): 2, ("e", "dog"): 1}
