"""Editing many captions, finding images, and undoing."""

import json
import os
import subprocess
import tempfile
from itertools import takewhile
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kit import IMAGE, TAGLOOM, write
from PIL import Image
from skimage import data as photographs
from test_editing import contents

from tagloom.engine.captions.caption import clean
from tagloom.engine.dataset.editing.bulk import TagEdit, plan_edit
from tagloom.engine.dataset.editing.history import BACKUP
from tagloom.engine.dataset.editing.undo import undo
from tagloom.engine.dataset.formats.reading import read_dataset
from tagloom.engine.dataset.search import TagIndex, tags_of
from tagloom.engine.settings import DatasetSettings

CASES = yaml.safe_load(Path(__file__).with_name("edit_cases.yaml").read_bytes())
TAGS = ["1girl", "long_hair", "\\(x\\)", "$1,000,000", "café", "^_^", "16:9", "two  spaces", ":d", "no"]
LAYOUTS = st.sampled_from(["text", "bars", "block", "mapping", "flow", "string"])


def quoted(tag):
    return tag if tag.replace("_", "").isalnum() else f"'{tag}'"


def shared_start(first, second):
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


def caption_file(layout, tags, gap, line_end):
    """The test's own writer. It has no name in common with the code under test."""
    main, *rest = tags
    text = {
        "text": f" {gap.join(tags)}\n",
        "bars": f"{main} ||| {gap.join(rest)} ||| end",
        "block": f"# mine\nmain_prompt: {quoted(main)}  # why\ntags:\n"
        + "".join(f"-  {quoted(t)}\n" for t in rest)
        + "\nmultiply: 2",
        "mapping": f"main_prompt: {quoted(main)}\ntags:\n"
        + "".join(f"\t- tag: {quoted(t)}\n\t\tweight: 2\n" for t in rest),
        "flow": f"main_prompt: {quoted(main)}\ntags: [ {', '.join(map(quoted, rest))} ] # all\n",
        "string": f"main_prompt: {quoted(main)}\ntags: '{gap.join(rest)}'\n",
    }[layout]
    return text.replace("\n", line_end)


@pytest.mark.windows
@given(
    LAYOUTS,
    st.lists(st.sampled_from(TAGS), min_size=3, max_size=6, unique=True),
    st.sampled_from([", ", ",", " ,  "]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["rename", "remove", "add", "trigger"]),
    st.data(),
)
def test_an_edit_changes_only_its_tags_bytes_and_undo_restores_all(layout, tags, gap, line_end, encoding, kind, drawn):
    if "$1,000,000" in tags and gap == ",":
        gap = ", "  # else a number beside it would be ambiguous
    target = drawn.draw(st.sampled_from(tags[1:]))
    edit, wanted = {
        "rename": (TagEdit(rename_tags=f"{target} -> new"), ["new" if tag == target else tag for tag in tags]),
        "remove": (TagEdit(remove_tags=target), [tag for tag in tags if tag != target]),
        "add": (TagEdit(add_tags=f"new, {target}"), [*tags, "new"]),
        "trigger": (TagEdit(trigger="new"), ["new", *tags]),
    }[kind]
    name = "a.txt" if layout in ("text", "bars") else "a.yaml"
    with tempfile.TemporaryDirectory() as scratch:
        old = caption_file(layout, tags, gap, line_end)
        folder = write(
            Path(scratch), {"a.png": b"", name: {"text": old, "encoding": encoding}, "b.png": b"", "b.txt": "b"}
        )
        before = contents(folder)
        plan_edit(read_dataset(DatasetSettings(folder)), [0], edit).apply()
        found = tags_of(read_dataset(DatasetSettings(folder)).examples[0].caption)
        assert found == [*map(clean, wanted), *["end"] * (layout == "bars")]
        new = (folder / name).read_bytes()
        if kind == "remove":
            assert new == caption_file(layout, wanted, gap, line_end).encode(encoding)
        else:  # one stretch changed, which holds no other tag
            text = new.decode(encoding)
            start = shared_start(old, text)
            end = shared_start(old[start:][::-1], text[start:][::-1])
            gone = old[start : len(old) - end]
            assert gone in {"rename": quoted(target), "add": "", "trigger": ""}[kind] or gone == tags[0]
            assert text.encode(encoding) == new
        assert (folder / "b.txt").read_bytes() == b"b"
        undo(scratch)
        assert contents(folder) == before


@pytest.mark.parametrize(
    ("old", "flags", "new"),
    [
        ("a, b, c. A tram waits at the stop.", ["--remove_tags", "c"], "a, b. A tram waits at the stop."),
        ("a, b. A tram waits at the stop.", ["--add_tags", "c"], "a, b, c. A tram waits at the stop."),
        ("A tram waits at the stop.", ["--trigger", "ohwx"], "ohwx, A tram waits at the stop."),
        ("A cat waits at the stop. fog", ["--remove_tags", "*a*, fog"], "A cat waits at the stop."),
        (
            "A red tram waits here, fog, and rain.",
            ["--rename_tags", "f* -> x"],
            "A red tram waits here, fog, and rain.",
        ),
        ("a, b\nc, d\n", ["--remove_tags", "b, c"], "a\nd\n"),
        ("1girl, ohwx, hat", ["--trigger", "ohwx"], "ohwx, 1girl, hat"),
        ("a, blu, Blue_Eyes, blue", ["--rename_tags", "blu -> blue, blue eyes -> red eyes"], "a, red eyes, blue"),
        ("a b_c\n", ["--add_tags", "long hair", "--caption_separator", " "], "a b_c long_hair\n"),
        ("", ["--add_tags", "x"], "x"),
        ("<s>a, b</s>", ["--rename_tags", "a -> c, b -> d", "--add_tags", "x"], "<s>c, d, x</s>"),
        ("<s>t, b", ["--rename_tags", "t -> c"], "<s>c, b"),
        ("m, a\r\n\r\nm, b", ["--add_tags", "x", "--trigger", "t"], "t, m, a, x\r\n\r\nt, m, b, x"),
        ("m, a\nx\nm, b\nx", ["--remove_tags", "x"], "m, a\nm, b"),
        ("h ||| a\nk ||| b\n", ["--add_tags", "x", "--trigger", "t"], "t, h ||| a, x\nt, k ||| b, x\n"),
        ("h |||\na, b\n||| end", ["--add_tags", "x", "--trigger", "t"], "t, h |||\na, b, x\n||| end"),
        (
            "A red tram waits at the\nstop in the fog.",
            ["--trigger", "t"],
            "t, A red tram waits at the\nstop in the fog.",
        ),
        ("m, Blu_Hair, a \\(b\\)", ["--rename_tags", "blu * -> blue *, a * -> c *"], "m, blue Hair, c \\(b\\)"),
        ("m, red and tan, x", ["--rename_tags", "* and * -> * or *, x -> *_*"], "m, red or tan, *_*"),
        ("m, {blu|red} hair", ["--rename_tags", "blu * -> blue *"], "m, {blue|red} hair"),
        ("m, {blu|red} hair", ["--remove_tags", "*red*"], "m, {blu hair|}"),
        ("m, {a|b|c|d}", ["--remove_tags", "b, c"], "m, {a| | |d}"),
        ("m, {a, b|c}, x", ["--remove_tags", "{a, b|c}"], "m, x"),
        ("{t man|a man}, x", ["--trigger", "t"], "{t man|t, a man}, x"),
        ("x, [trigger]", ["--trigger", "t"], "t, x"),
        ("x, Here t waits at the stop.", ["--trigger", "t"], "x, Here t waits at the stop."),
        ("t woman, x", ["--trigger", "t, coat"], "coat, t woman, x"),
        ("m", ["--add_tags", "year:2020, 16:9, 1,200 cats"], "m, year:2020, 16:9, 1,200 cats"),
        ("m, a, b, c", ["--remove_tags", "a", "--remove-tags=c"], "m, b"),
        ("Steps: 20, Sampler: Euler", ["--add_tags", "x"], "x\nSteps: 20, Sampler: Euler"),
        ("m\rSteps: 2, Sampler: a, m", ["--rename_tags", "m -> n"], "n\rSteps: 2, Sampler: a, m"),
    ],
)
def test_edits_of_one_caption(tagloom, tmp_path, old, flags, new):
    assert tagloom("edit", write(tmp_path, {"a.png": b"", "a.txt": old}), *flags).code == 0
    assert (tmp_path / "a.txt").read_bytes() == new.encode()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_edit_cases(tagloom, tmp_path, case):
    write(tmp_path, case["files"] | {f"{Path(name).stem}.png": b"" for name in case["files"]})
    assert tagloom("edit", tmp_path, *case["args"]).code == 0
    assert {name: (tmp_path / name).read_bytes().decode() for name in case["files"]} == case["expect"]


@pytest.mark.parametrize("typed", ["fog * 0.5, dog", "(fog:0.5), dog", "fog: 0,5, dog"])
@pytest.mark.parametrize(
    "files", [{"a.txt": "m, hat"}, {"a.txt": "m, hat, fog"}, {"a.yaml": "main_prompt: m\ntags: [hat]"}]
)
def test_an_added_tag_gets_its_weight(tagloom, tmp_path, files, typed):
    assert tagloom("edit", write(tmp_path, {"a.png": b""} | files), "--add_tags", typed).code == 0
    assert read_dataset(DatasetSettings(tmp_path)).examples[0].caption[:3] == ("m", ("hat", "fog", "dog"), (1, 0.5, 1))


def test_the_trigger_joins_the_main_prompt_in_whichever_file_has_it(tagloom, tmp_path):
    files = {"a.yaml": "tags: [x]", "a.txt": "m\nt m", "b/local.yaml": "main_prompt: t style", "b/b.txt": "m"}
    tagloom("edit", write(tmp_path, files | {"a.png": b"", "b/b.png": b""}), "--trigger", "t")
    assert {name: (tmp_path / name).read_text() for name in files} == files | {"a.txt": "t, m\nt m"}


@pytest.mark.windows
@pytest.mark.parametrize(
    ("text", "encoding", "flags", "tags"),
    [
        ("m, naïve, x", "cp1252", ["--add_tags", "猫"], ["m", "naïve", "x", "猫"]),
        ("m, café, x", "cp1252", ["--add_tags", "«éé»"], ["m", "café", "x", "«éé»"]),
        ("女, 长发", "gbk", ["--remove_tags", "长发", "--caption_encoding", "gbk"], ["女"]),  # valid UTF-8 by itself
    ],
)
def test_what_an_edit_writes_is_read_back(tagloom, tmp_path, text, encoding, flags, tags):
    write(tmp_path, {"a.png": b"", "a.txt": {"text": text, "encoding": encoding}})
    assert tagloom("edit", tmp_path, *flags).code == 0
    dataset = read_dataset(DatasetSettings(tmp_path, encoding))
    assert [example.caption.pieces for example in dataset.examples] == [tags]


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        ({"a.txt": {"text": "m, 狗", "encoding": "gbk"}}, ["--add_tags", "猫"], "garble"),
        ({"a.txt": {"text": "m, 猫", "encoding": "gbk"}}, ["--add_tags", "狗", "--caption_encoding", "gbk"], "garble"),
        ({"a.txt": {"text": "m, 猫, 狗", "encoding": "gbk"}}, ["--add_tags", "café"], "garble"),
        ({"a.txt": {"text": "m, 猫", "encoding": "shift_jis"}}, ["--add_tags", "x * 2"], "garble"),
        ({"a.txt": {"text": "m, кот, x", "encoding": "cp1251"}}, ["--add_tags", "дом"], "garble"),
        ({"a.txt": ",".join(f"t{n}" for n in range(2001))}, ["--add_tags", "x"], "2,000 tags"),
        (
            {"a.txt": "m", "global.yaml": f"tags: {[f't{n}' for n in range(1999)]}"},
            ["--add_tags", "x, y"],
            "2,000 tags",
        ),
        ({"a.txt": "m, x" + " " * 999_990}, ["--rename_tags", "x -> a much longer name"], "1 MB"),
        ({"a.txt": "m, x\nm, y"}, ["--add_tags", "z * 2"], "lines"),
        ({"a.txt": "m, x"}, ["--trigger", "(t:1.2)"], "no weight"),
        ({"a.txt": "m, x"}, ["--rename_tags", "x -> (y:1.2)"], "no weight"),
        ({"a.txt": "m, x y"}, ["--rename_tags", "x * -> * z *"], "more stars"),
        ({"a.txt": "m, " + "{a|b} " * 20}, ["--remove_tags", "a"], "too many wildcards"),
        ({"a.txt": "m"}, ["--trigger", "s", "--trigger", "t"], "given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_that_would_do_harm_changes_nothing(tagloom, tmp_path, files, flags, words):
    before = contents(write(tmp_path, {"0.png": b"", "0.txt": "m, x", "a.png": b""} | files))
    assert words in tagloom("edit", tmp_path, *flags).err
    assert contents(tmp_path) == before


def test_a_search_finds_a_trigger_within_the_main_prompt_or_a_sentence(tmp_path):
    texts = ["ohwx woman, x", "x, Here OHWX waits at the stop.", "x\nohwx man", "x, ohwx coat", "ohwxy, x"]
    write(tmp_path, {f"{n}.png": b"" for n in range(5)} | {f"{n}.txt": text for n, text in enumerate(texts)})
    assert TagIndex(read_dataset(DatasetSettings(tmp_path)).examples).matching("ohwx").nonzero()[0].tolist() == [
        0,
        1,
        2,
    ]


def test_filters_dry_runs_and_undoing_step_by_step(tagloom, tmp_path):
    captions = {"x/1": "m, cat", "x/2": "m, cat, hat", "y/3": "m, medication"}
    write(tmp_path, {f"{n}.png": b"" for n in captions} | {f"{n}.txt": text for n, text in captions.items()})
    write(tmp_path, {"5_dog/4.png": b""})
    first = contents(tmp_path)
    flags = ["--add_tags", "pet", "--with_tag", "cat", "--without_tag", "hat"]
    assert "would change 1 of 1 images" in tagloom("edit", tmp_path, *flags, "--dry_run").out
    assert contents(tmp_path) == first
    tagloom("edit", tmp_path, *flags)
    second = contents(tmp_path)
    tagloom("edit", tmp_path, "--trigger", "ohwx", "--folder", "5_dog")
    shown = {record["image"]: record["caption"] for record in tagloom("captions", tmp_path, "--json").records}
    assert list(shown.values()) == ["ohwx, dog", "m, cat, pet", "m, cat, hat", "m, medication"]
    assert "the trigger ohwx" in tagloom("undo", tmp_path).out
    assert contents(tmp_path) == second
    tagloom("undo", tmp_path)
    assert contents(tmp_path) == first
    assert "nothing to undo" in tagloom("undo", tmp_path).err


def test_a_folders_tag_is_renamed_only_for_all_its_images(tagloom, tmp_path):
    write(tmp_path, {"a.png": b"", "a.txt": "m, x", "b.png": b"", "b.txt": "m", "global.yaml": "tags: [blu]\n"})
    assert "1 get their tags from" in tagloom("edit", tmp_path, "--rename_tags", "blu -> blue", "--with_tag", "x").out
    assert "changed 2 of 2" in tagloom("edit", tmp_path, "--rename_tags", "blu -> blue").out
    assert (tmp_path / "global.yaml").read_text() == "tags: [blue]\n"


@pytest.mark.windows
def test_undo_loses_no_later_work_and_stays_in_the_dataset(tagloom, tmp_path):
    folder = write(tmp_path / "data", {"a.png": b"", "a.txt": "m, x"})
    tagloom("edit", folder, "--add_tags", "y")
    write(folder, {"a.txt": "mine"})
    assert "would lose" in tagloom("undo", folder).err
    assert (folder / "a.txt").read_text() == "mine"
    write(folder, {f"{BACKUP}/000002.jsonl": f'"x"\n{json.dumps([["../outside.txt", "planted", None]])}\n'})
    assert "damaged" in tagloom("undo", folder).err
    assert not (tmp_path / "outside.txt").exists()


def test_a_kill_in_the_middle_leaves_each_file_old_or_new_and_can_be_undone(tagloom, tmp_path):
    write(
        tmp_path,
        {f"{n:04d}.{kind}": text for n in range(8000) for kind, text in (("png", b""), ("txt", f"m, old, {n}"))},
    )
    before = contents(tmp_path)
    for _ in range(4):  # on a busy machine, the kill may come too late
        with subprocess.Popen([*TAGLOOM, "edit", tmp_path, "--rename_tags", "old -> new"]) as editor:
            while editor.poll() is None and b"new" not in (tmp_path / "0020.txt").read_bytes():
                continue
            editor.kill()
        texts = {(tmp_path / f"{n:04d}.txt").read_text().removesuffix(f", {n}") for n in range(8000)}
        assert tagloom("undo", tmp_path).code == 0
        assert contents(tmp_path) == before
        if texts != {"m, new"}:
            break
    assert texts == {"m, old", "m, new"}


@pytest.mark.windows
def test_a_hard_links_twin_stays_and_a_file_left_padded_by_a_kill_is_undone(tagloom, tmp_path):
    data = write(tmp_path / "data", {"a.png": b"", "a.txt": "m, longer\n", "b.png": b"", "b.txt": "m, longer\n"})
    before = contents(data)
    os.link(data / "a.txt", tmp_path / "twin.txt")
    tagloom("edit", data, "--rename_tags", "longer -> x")
    assert [path.read_text() for path in (data / "a.txt", tmp_path / "twin.txt")] == ["m, x\n", "m, longer\n"]
    write(data, {"b.txt": "m, x\n     "})
    assert [record["caption"] for record in tagloom("captions", data, "--json").records] == ["m, x"] * 2
    assert tagloom("undo", data).code == 0
    assert contents(data) == before


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("cat", [0, 1]),
        ("*cat*", [0, 1, 2]),
        ("CAT, not long hair", [1]),
        ("-cat", [2]),
        ("-_-", [1]),
        ("ganyu_\\(genshin_impact\\)", [0]),
        ("ohwx", [2]),
        ("cats", []),
        ("folder: cats, file: 1", [1]),
    ],
)
def test_a_search_matches_whole_tags(tmp_path, query, rows):
    texts = ["cat, long_hair, ganyu (genshin impact)", "cat, -_-", "ohwx, 1girl ||| medication"]
    write(tmp_path, {f"cats/{n}.png": b"" for n in range(3)} | {f"cats/{n}.txt": text for n, text in enumerate(texts)})
    assert TagIndex(read_dataset(DatasetSettings(tmp_path)).examples).matching(query).nonzero()[0].tolist() == rows


def test_the_tags_are_listed_with_the_traits_of_a_character(tagloom, tmp_path):
    texts = ["1girl, blue hair, red eyes, smile"] * 4 + ["1girl, blue hair, smile, closed eyes"]
    write(tmp_path, {f"{n}.png": b"" for n in range(5)} | {f"{n}.txt": text for n, text in enumerate(texts)})
    result = tagloom("edit", tmp_path)
    assert result.out.split()[:2] == ["5", "1girl"]
    assert result.err.strip().endswith("learns them: blue hair, red eyes")


def warnings(tagloom, folder, kind):
    return [w for w in tagloom("check", folder, "--json").records[0]["warnings"] if w["kind"] == kind]


def test_a_trigger_behind_1girl_is_missed_where_it_is_missing(tagloom, tmp_path):
    texts = ["1girl, ohwx, solo, hat"] * 8 + ["1girl, solo, hat", "1girl, bench"] * 2
    write(tmp_path, {f"{n:02d}.png": IMAGE for n in range(12)} | {f"{n:02d}.txt": text for n, text in enumerate(texts)})
    assert [Path(w["file"]).stem for w in warnings(tagloom, tmp_path, "missing_trigger")] == ["08", "09", "10", "11"]


def test_resized_and_resaved_copies_are_found_and_other_crops_are_not(tagloom, tmp_path):
    for name in ("astronaut", "coffee", "chelsea", "camera"):
        photograph = Image.fromarray(getattr(photographs, name)())
        photograph.save(tmp_path / f"{name}.png")
        photograph.resize((photograph.width // 3, photograph.height // 3)).save(tmp_path / f"{name}-small.png")
        photograph.save(tmp_path / f"{name}_saved.jpg", quality=40)
        photograph.crop((40, 30, photograph.width, photograph.height)).save(tmp_path / f"{name}-crop.png")
    found = sorted(Path(w["file"]).stem[-5:] for w in warnings(tagloom, tmp_path, "duplicate"))
    assert found == ["saved"] * 4 + ["small"] * 4


def test_uneven_folders_and_captions_from_names_are_told(tagloom, tmp_path):
    write(
        tmp_path,
        {f"{folder}/a cat {n}.png": IMAGE for folder, count in (("a", 30), ("b", 8), ("c", 3)) for n in range(count)},
    )
    assert len(warnings(tagloom, tmp_path, "uneven_folders")) == 2
    assert "Captioned by their file names: 41" in tagloom("check", tmp_path).out
    assert "balance_folders" not in tagloom("check", tmp_path, "--balance_folders").out
