import os
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import IMAGE, write

from tagloom.engine.captions.caption import clean
from tagloom.engine.dataset.editing.caption_files import CaptionFiles
from tagloom.engine.dataset.editing.fields import (
    Fields,
    fields_of,
    inherited_tags,
    save_fields,
    sharing_images,
    stamp_of,
)
from tagloom.engine.dataset.editing.undo import undo
from tagloom.engine.dataset.formats.reading import read_dataset
from tagloom.engine.errors import TagloomError
from tagloom.engine.settings import DatasetSettings

pytestmark = pytest.mark.windows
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
    {"x/a.png.caption": {"text": "a café, hat, bell\r\n", "encoding": "cp1252"}},
    {"x/a.txt": "a cat, hat", "x/a.caption": "a dog", "x/a.yaml": "multiply: 2"},
    {"x/a.yaml": YAML, "x/a.txt": "bell"},
    {"x/a.yml": "```yaml\n  tags:\n  - tag: hat\n  weight: 2\n```\n"},
]
WORDS = st.sampled_from(
    ["hat", "bell", "no", "null", "16:9", ":d", "#1", "猫", "'x'", "- y", "x * 3", "\\(z\\)", "*_*", "{a|b}"]
)


def opened(folder, **settings):
    dataset = read_dataset(DatasetSettings(folder, **settings))
    return CaptionFiles(dataset).of(dataset.examples[0].path), dataset.examples[0]


def saved(folder, main, tags, tail="", **settings):
    files, _ = opened(folder, **settings)
    return save_fields(files, Fields(main, tags, tail), stamp_of(files))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@given(
    st.sampled_from(STARTS),
    WORDS.filter(lambda word: word != "x * 3"),
    st.lists(st.tuples(WORDS, st.sampled_from([1, 1, 0, 0.25, 1e-7])), max_size=4, unique_by=lambda pair: pair[0]),
    st.booleans(),
)
def test_the_dataset_reads_back_what_the_editor_held(start, main, tags, inherits):
    tags = [(tag, weight) for tag, weight in tags if tag != main]
    with tempfile.TemporaryDirectory() as scratch:
        folder = write(
            Path(scratch), {"x/a.png": b""} | start | ({"global.yaml": "tags: [shared]"} if inherits else {})
        )
        example = opened(folder)[1]
        before = contents(folder)
        words = saved(folder, main, "\n".join(f"{tag} * {weight}" for tag, weight in tags))
        again, read = opened(folder)
        assert read.caption.main == clean(main)
        held = {clean(tag): weight for tag, weight in tags} | ({"shared": 1} if inherits else {})
        assert dict(zip(read.caption.tags, read.caption.weights, strict=True)) == held
        assert (inherited_tags(again), read.multiply, read.flip_p) == (
            ["shared"] * inherits,
            example.multiply,
            example.flip_p,
        )
        assert saved(folder, *fields_of(again)) == "Nothing has changed."
        if words != "Nothing has changed.":
            undo(str(folder))
        assert contents(folder) == before


def test_other_keys_and_comments_stay(tmp_path):
    saved(write(tmp_path, {"a.png": IMAGE, "a.yaml": YAML}), "a dog", "hat * 0.5\na, b * 2\nnew, newer")
    wanted = YAML.replace("a cat", "a dog").replace("weight: 3", "weight: 0.5")
    added = "'a, b'\n    weight: 2\n  - tag: new\n  - tag: newer\n"
    assert (tmp_path / "a.yaml").read_text() == wanted.replace("'a, b'\n", added)


def test_saving_one_tag_leaves_the_others_as_they_were_written(tmp_path):
    text = "ganyu_\\(genshin\\),  $1,000,000 ,hat,\r\nbell\r\n"
    files, _ = opened(write(tmp_path, {"a.png": IMAGE, "a.txt": {"text": text, "encoding": "utf-16"}}))
    main, tags, _ = fields_of(files)
    saved(tmp_path, main, tags.replace("hat", "cap"))
    assert (tmp_path / "a.txt").read_bytes() == text.replace("hat", "cap").encode("utf-16")


def test_a_main_prompt_with_a_comma_writes_no_bars(tmp_path):
    assert "keep_tags to 1" in saved(write(tmp_path, {"a.png": IMAGE, "a.txt": "ohwx, hat"}), "ohwx, 1girl", "hat")
    assert (tmp_path / "a.txt").read_text() == "ohwx, 1girl, hat"


def test_a_weight_leaves_keep_tags_alone_and_text_returns_without_it(tagloom, tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.txt": "m, kept, \\(b\\), c\n"})
    assert "shuffled by weight" in saved(tmp_path, "m", "kept\n(b)\nc * 9")
    records = tagloom("captions", tmp_path, "--shuffle_tags", "--keep_tags", 1, "--epochs", 40, "--json").records
    orders = Counter(record["caption"] for record in records)
    assert orders.keys() == {"m, kept, c, (b)", "m, kept, (b), c"}
    assert orders["m, kept, c, (b)"] > 30
    saved(tmp_path, "m", "kept\n(b)\nc")
    assert [(path.name, path.read_text()) for path in tmp_path.glob("a.[ty]*")] == [("a.txt", "m, kept, \\(b\\), c\n")]


@pytest.mark.parametrize(
    ("line", "tag", "weight"),
    [
        ("red hair*2", "red hair", 2),
        ("outdoors: 3", "outdoors", 3),
        ("(sunset:1.3)", "sunset", 1.3),
        ("fog × 0,5", "fog", 0.5),
        ("sunset:1,3", "sunset", 1.3),
        *((tag, tag, 1) for tag in ("(year:2020)", "score:9", "age: 25", "1920 × 1080", "$1,000")),
        *((tag, tag, 1) for tag in ("16:9", ":3", "2*3", "re:0", "score_9", "year:2020", "year: 2020")),
    ],
)
def test_weights_are_read_as_people_write_them(tmp_path, line, tag, weight):
    saved(write(tmp_path, {"a.png": IMAGE, "a.txt": "m"}), "m", line)
    assert opened(tmp_path)[1].caption[1:3] == ((tag,), (weight,))


def test_each_tag_of_a_line_has_its_own_weight(tmp_path):
    saved(write(tmp_path, {"a.png": IMAGE, "a.txt": "m"}), "m", "(fog:1.3), hat * 2, dog\n(cup, mug:0.5)")
    assert opened(tmp_path)[1].caption[1:3] == (("fog", "hat", "dog", "cup", "mug"), (1.3, 2, 1, 0.5, 0.5))


@pytest.mark.parametrize(
    ("main", "tags", "text"),
    [
        ("zib", "1girl\nsmile\nhat", "zib, 1girl, smile\r\nzib,hat,1girl\r\n"),
        ("ohwx", "woman\nsmile\nhat", "ohwx, woman, smile\r\nohwx,hat,woman\r\n"),
        ("ohwx", "smile\nhat", "ohwx, smile\r\nohwx,hat\r\n"),
        ("ohwx", "1girl\nsmile\nhat\nfog", "ohwx, 1girl, smile, fog\r\nohwx,hat,1girl,fog\r\n"),
        ("zib, ohwx", "1girl\nsmile\nhat", "zib, ohwx, 1girl, smile\r\nzib,ohwx,hat,1girl\r\n"),
        ("ohwx", "smile\n1girl\nhat", "ohwx, smile, 1girl\r\nohwx,1girl,hat\r\n"),
    ],
)
def test_the_editor_changes_every_line_and_keeps_them_apart(tmp_path, main, tags, text):
    saved(write(tmp_path, {"a.png": IMAGE, "a.txt": "ohwx, 1girl, smile\r\nohwx,hat,1girl\r\n"}), main, tags)
    assert (tmp_path / "a.txt").read_bytes() == text.encode()


def test_a_changed_tag_stays_in_its_line_beside_a_yaml_file(tmp_path):
    saved(write(tmp_path, {"a.png": IMAGE, "a.txt": "m, x\nm, y", "a.yaml": "tags: [z]"}), "m", "z * 2\nx\nwhy")
    assert [line.pieces for line in opened(tmp_path)[1].caption.lines] == [["m", "z", "x"], ["m", "z", "why"]]


def test_a_weight_keeps_wildcards_whole(tagloom, tmp_path):
    text = "{a cat, sitting|a dog}, {red hat, scarf|cap}, fog\n"
    fields = fields_of(opened(write(tmp_path, {"a.png": IMAGE, "a.txt": text}))[0])
    assert fields == ("{a cat, sitting|a dog}", "{red hat, scarf|cap}\nfog", "")
    saved(tmp_path, fields.main, fields.tags + " * 2")
    records = tagloom("captions", tmp_path, "--wildcards", "--epochs", 40, "--json").records
    assert {frozenset(record["caption"].split(", ")) for record in records} == {
        frozenset(f"{main}, {tags}, fog".split(", "))
        for main in ("a cat, sitting", "a dog")
        for tags in ("red hat, scarf", "cap")
    }
    saved(tmp_path, *fields)
    assert (tmp_path / "a.txt").read_text() == text


def test_images_that_share_a_caption_are_named(tmp_path):
    files, _ = opened(write(tmp_path, {"a.jpg": IMAGE, "a.png": IMAGE, "ab.png": IMAGE, "a.txt": "m"}))
    assert sharing_images(files) == ["a.png"]


def test_an_image_named_like_a_folder_file_gets_a_file_of_its_own(tmp_path):
    saved(write(tmp_path, {"global.png": IMAGE, "z.png": IMAGE}), "a globe", "blue * 2")
    assert [e.caption.pieces for e in read_dataset(DatasetSettings(tmp_path)).examples] == [["a globe", "blue"], ["z"]]


@pytest.mark.parametrize(
    ("files", "edit", "words"),
    [
        ({"a.txt": "a"}, ("b", "c * -1"), "weight cannot be '-1'"),
        ({"a.txt": "a"}, ("b", "c * 2", "end"), "no ending"),
        ({"a.yaml": "{tags: [a], multiply: 2}"}, ("b", "c"), "too unusual"),
        ({"a.txt": "a"}, ("(b:1.3)", "c"), "takes no weight"),
        ({"a.txt": "a"}, ("b * 2, c", "d"), "takes no weight"),
        ({"a.txt": "m, x\nm, y"}, ("m", "x * 2\ny"), "merge this caption's lines"),
        ({"a.txt": "m, x\nn, y", "a.yaml": "tags: [z]"}, ("m", "z\nx * 2\nn\ny"), "merge this caption's lines"),
        ({"a.txt": "m, x\nSteps: 20, Sampler: Euler"}, ("m", "x * 2"), "generation settings"),
        ({"a.txt": {"text": "m, 狗, x", "encoding": "gbk"}}, ("m", "¹·\nx * 2"), "garble"),
        ({"a.txt": "a"}, ("b", "\n".join(f"t{n}" for n in range(2001))), "2,000 tags"),
        ({"a.txt": "a"}, ("b", "c ||| d"), "cannot hold"),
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
    stamp = stamp_of(opened(write(tmp_path, {"a.png": IMAGE, "a.txt": "a cat"}))[0])
    status = (tmp_path / "a.txt").stat()
    files, _ = opened(write(tmp_path, change))
    os.utime(tmp_path / "a.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(TagloomError, match="changed on disk"):
        save_fields(files, Fields("mine", ""), stamp)
