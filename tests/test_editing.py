import os
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kit import IMAGE, write

from tagloom.engine.dataset.editing.caption_files import BACKUP, Sidecars
from tagloom.engine.dataset.formats.reading import read_dataset
from tagloom.engine.errors import TagloomError
from tagloom.engine.settings import DatasetSettings

YAML = """# mine
multiply: 2  # twice
tags:
  - tag: hat
    weight: 3
    note: felt
  - tag: 'a, b'

# why
flip_p: 0.5
Main_Prompt: a cat
"""
STARTS = [
    {},
    {"x/a.txt": "a cat, hat"},
    {"x/a.png.caption": {"text": "a café, hat\r\nbell\r\n", "encoding": "cp1252"}},
    {"x/a.txt": "a cat, hat", "x/a.caption": "a dog", "x/a.yaml": "multiply: 2"},
    {"x/a.yaml": YAML, "x/a.txt": "bell"},
    {"x/a.yml": "```yaml\n  tags:\n  - tag: hat\n  weight: 2\n```\n"},
]
WORDS = st.sampled_from(
    ["hat", "a, b", "no", "null", "16:9", ":d", "#1", "猫", "'x'", "- y", "x * 3 * 1", "\\(z\\)", "*_*", "|||", "{a|b}"]
)


def opened(folder, **settings):
    dataset = read_dataset(DatasetSettings(folder, **settings))
    return Sidecars.read(dataset, dataset.examples[0].path), dataset.examples[0]


def saved(folder, main, tags, tail="", **settings):
    files, _ = opened(folder, **settings)
    return files.save(files.edited(main, tags, tail), files.stamp)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.*") if path.is_file()}


@given(
    st.sampled_from(STARTS),
    st.one_of(st.just(""), WORDS),
    st.lists(st.tuples(WORDS, st.sampled_from(["", "", " * 0", " × 0,25", " * 1e-7"])), max_size=4),
    st.booleans(),
    st.sampled_from([None, ";"]),
)
def test_the_dataset_reads_back_what_the_editor_held(start, main, tags, inherits, separator):
    with tempfile.TemporaryDirectory() as scratch:
        folder = write(
            Path(scratch), {"x/a.png": b""} | start | ({"global.yaml": "tags: [shared]"} if inherits else {})
        )
        (files, example), before = opened(folder, caption_separator=separator), contents(folder / "x")
        wanted = files.edited(main, "\n".join(tag + weight for tag, weight in tags), "")
        files.save(wanted, files.stamp)
        again, read = opened(folder, caption_separator=separator)
        assert again.own[:4] == wanted[:4] == again.edited(again.own.main, again.tag_lines, "")[:4]
        assert read.caption[:3] == (
            wanted.main,
            (*wanted.tags, *["shared"] * inherits),
            (*wanted.weights, *[1] * inherits),
        )
        assert (again.inherited, read.multiply, read.flip_p) == (
            ["shared"] * inherits,
            example.multiply,
            example.flip_p,
        )
        after, backup = contents(folder / "x"), {p.name: p.read_bytes() for p in folder.glob(f"x/{BACKUP}/*/*")}
        assert not any(b"shared" in content for content in after.values())
        assert all(content in (after.get(name), backup.get(name)) for name, content in before.items())


def test_other_keys_and_comments_stay(tmp_path):
    saved(write(tmp_path, {"a.png": IMAGE, "a.yaml": YAML}), "a dog", "a, b\nhat * 0.5\nnew, newer")
    text = (tmp_path / "a.yaml").read_text()
    tags = [{"tag": "a, b"}, {"tag": "hat", "weight": 0.5, "note": "felt"}, {"tag": "new"}, {"tag": "newer"}]
    assert yaml.safe_load(text) == {"multiply": 2, "main_prompt": "a dog", "tags": tags, "flip_p": 0.5}
    assert text.startswith("# mine\nmultiply: 2  # twice\n")
    assert text.endswith("\n\n# why\nflip_p: 0.5\n")


def test_text_stays_text_until_it_has_a_weight(tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.txt": "a cat, hat"})
    assert "weight" not in saved(tmp_path, "a cat, asleep", "hat", "the end")
    assert (tmp_path / "a.txt").read_text() == "a cat, asleep ||| hat ||| the end\n"
    assert "Nothing has changed" in saved(tmp_path, " a cat,  asleep", "hat\n\n", "the end")
    assert "shuffled by weight" in saved(tmp_path, "a cat", "hat * 2")
    assert set(contents(tmp_path)) == {"a.png", "a.yaml"}
    assert len(list(tmp_path.glob(f"{BACKUP}/*/a.txt"))) == 2


def test_an_image_named_like_a_folder_file_gets_a_file_of_its_own(tmp_path):
    saved(write(tmp_path, {"global.png": IMAGE, "z.png": IMAGE}), "a globe", "blue * 2")
    assert [e.caption.pieces for e in read_dataset(DatasetSettings(tmp_path)).examples] == [["a globe", "blue"], ["z"]]


@pytest.mark.parametrize(
    ("files", "edit", "words"),
    [
        ({"a.txt": "a"}, ("b", "c * -1"), "A weight cannot be '-1'"),
        ({"a.txt": "a"}, ("b", "c * 2", "end"), "no ending"),
        ({"a.yaml": "{tags: [a], multiply: 2}"}, ("b", "c"), "too unusual"),
        ({"metadata.csv": "file_name,text\na.png,x"}, ("b", "c"), "metadata file"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_changes_nothing(tmp_path, files, edit, words):
    before = contents(write(tmp_path, {"a.png": IMAGE} | files))
    with pytest.raises(TagloomError, match=words):
        saved(tmp_path, *edit)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("change", [{"a.txt": "a dog"}, {"a.yaml": "tags: [x]"}])
def test_a_change_on_disk_is_not_overwritten(tmp_path, change):
    stamp, status = opened(write(tmp_path, {"a.png": IMAGE, "a.txt": "a cat"}))[0].stamp, (tmp_path / "a.txt").stat()
    files, _ = opened(write(tmp_path, change))
    os.utime(tmp_path / "a.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(TagloomError, match="changed on disk"):
        files.save(files.edited("mine", "", ""), stamp)
