"""Where the steps for undo are kept, what they may touch, and undoing after things were renamed.

In stored/undo-in-dataset, a version that kept its steps in the dataset made `edited` of `before`, in two steps.
"""

import errno
import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from kit import write

from tagloom.engine import files
from tagloom.engine.dataset.editing.undo import last_step

pytestmark = pytest.mark.windows
STORED = Path(__file__).parent / "stored" / "undo-in-dataset"
# The images differ in size. After the edit, all captions are the same.
DATASET = {
    "10_x/a.png": b"1",
    "10_x/a.txt": "m, Anna Schmidt",
    "10_x/b.png": b"22",
    "10_x/b.txt": "Anna Schmidt, m",
    "10_x/local.yaml": "tags: [Anna Schmidt, tram]\n",
    "10_y/a.png": b"333",
    "10_y/a.txt": "m,Anna Schmidt",
    "c.png": b"4444",
    "c.txt": "m, anna schmidt",
    "untouched.png": b"55555",
    "untouched.txt": "m",
}


def everything(folder):
    """Hidden files too."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rename(folder, *pairs):
    for old, new in pairs:
        (folder / old).rename(folder / new)


def plant(folder, *rows):
    write(folder, {".tagloom-backup/000001.jsonl": f'"x"\n{json.dumps(rows)}\n'})


def link_folder(link, target):
    if os.name == "nt":  # a junction needs no rights
        subprocess.run(["cmd", "/c", "mklink", "/J", link, target], capture_output=True, check=False)
    else:
        link.symlink_to(target)
    if not link.is_dir() or link.resolve() != target.resolve():
        pytest.skip("no links here")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TAGLOOM_HOME", str(folder := tmp_path_factory.mktemp("home")))
    return folder


@pytest.fixture
def edited(tagloom, tmp_path):
    folder = write(tmp_path / "data", DATASET)
    assert tagloom("edit", folder, "--remove_tags", "Anna Schmidt").code == 0
    return folder


@pytest.fixture
def twin(tmp_path):
    """What the dataset would be without the edit."""
    return write(tmp_path / "twin", DATASET)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "edited", tmp_path / "stored")


def test_removed_text_is_neither_in_the_dataset_nor_in_the_cache(tagloom, edited, twin, home, tmp_path, monkeypatch):
    assert not any(b"Schmidt" in data for data in everything(edited).values())
    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path / "new cache"))
    assert tagloom("undo", edited).code == 0
    assert everything(edited) == everything(twin)
    assert everything(home) == {}


@pytest.mark.parametrize(
    ("system", "variable", "parent"),
    [
        ("win32", "LOCALAPPDATA", "AppData/Local"),
        ("linux", "XDG_DATA_HOME", ".local/share"),
        ("darwin", None, "Library/Application Support"),
    ],
)
def test_the_steps_go_where_each_system_keeps_a_users_data(monkeypatch, tmp_path, system, variable, parent):
    for name in ("TAGLOOM_HOME", "LOCALAPPDATA", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("sys.platform", system)
    assert files.home_folder() == Path.home() / parent / "tagloom"
    if variable:
        monkeypatch.setenv(variable, str(tmp_path))
        assert files.home_folder() == tmp_path / "tagloom"


@pytest.mark.parametrize(
    "row",
    [
        ["run.bat", "planted", None],
        ["a.bat", "planted", None],
        ["a.bat", "planted", None, ".bat", 0, 0, None],
        ["requirements.txt", "planted", None],
        ["notes.txt", None, "mine"],
        ["config.yaml", "planted", None],
        ["a.png", None, "1"],
        ["a.png:hidden.txt", "planted", None],
        ["new/local.yaml", "planted", None],
        ["..\\outside.txt", "planted", None],
    ],
    ids=str,
)
def test_a_record_that_came_with_a_dataset_touches_only_captions(tagloom, tmp_path, row):
    folder = write(tmp_path / "data", {"a.png": b"1", "r.png": b"", "notes.txt": "mine"})
    before = everything(tmp_path)
    plant(folder, row)
    assert tagloom("undo", folder).code == 1
    assert everything(tmp_path) == before


@pytest.mark.parametrize("row", [["link/b.txt", "planted", "mine"], ["link/b.txt", None, "mine"]], ids=str)
def test_a_record_that_came_with_a_dataset_follows_no_link(tagloom, tmp_path, row):
    other = write(tmp_path / "other", {"b.png": b"", "b.txt": "mine"})
    plant(tmp_path / "data", row)
    link_folder(tmp_path / "data" / "link", other)
    assert "link that leaves the dataset" in tagloom("undo", tmp_path / "data").err
    assert (other / "b.txt").read_text() == "mine"


def test_records_behind_a_link_are_left_alone(tagloom, tmp_path, stored):
    folder = write(tmp_path / "data", {"c.png": b""})
    link_folder(folder / ".tagloom-backup", stored / ".tagloom-backup")
    assert "nothing to undo" in tagloom("undo", folder).err
    assert everything(stored) == everything(STORED / "edited")


def test_ones_own_edit_of_a_linked_folder_is_undone(tagloom, tmp_path):
    other = write(tmp_path / "other", {"b.png": b"", "b.txt": "mine"})
    link_folder(write(tmp_path / "data", {"a.png": b""}) / "link", other)
    assert "changed 2 of 2" in tagloom("edit", tmp_path / "data", "--add_tags", "tram").out
    assert tagloom("undo", tmp_path / "data").code == 0
    assert (other / "b.txt").read_text() == "mine"


@pytest.mark.parametrize("renamed", [[], [("10_x", "5_x")]], ids=str)
def test_stored_steps_leave_the_dataset_and_still_undo(tagloom, stored, tmp_path, renamed):
    before = shutil.copytree(STORED / "before", tmp_path / "before")
    rename(stored, *renamed)
    rename(before, *renamed)
    assert "c.png" in last_step(str(stored)).title
    tagloom("edit", stored, "--add_tags", "fog")
    assert not (stored / ".tagloom-backup").exists()
    said = [tagloom("undo", stored).out for _ in range(3)]
    assert "fog" in said[0]
    assert "removing Anna Schmidt" in said[2]
    assert everything(stored) == everything(before)


def test_stored_steps_leave_with_an_undo_and_with_an_edit_of_the_folder_above(tagloom, stored, tmp_path):
    inner = shutil.copytree(stored, tmp_path / "outer" / "inner")
    assert tagloom("undo", stored).code == 0
    assert tagloom("edit", inner.parent, "--add_tags", "fog").code == 0
    assert list(tmp_path.rglob(".tagloom-backup")) == []
    assert [tagloom("undo", folder).code for folder in (inner.parent, inner, inner)] == [0, 0, 0]
    assert everything(inner) == everything(STORED / "before")


def test_a_stored_step_waits_for_a_renamed_image(tagloom, stored):
    tagloom("undo", stored)
    rename(stored, ("c.png", "d.png"), ("c.txt", "d.txt"))
    before = everything(stored)
    assert "back their names" in tagloom("undo", stored).err
    assert everything(stored) == before
    rename(stored, ("d.png", "c.png"), ("d.txt", "c.txt"))
    assert tagloom("undo", stored).code == 0
    assert everything(stored) == everything(STORED / "before")


def test_a_stored_step_with_an_ending_of_ones_own_needs_that_setting(tagloom, tmp_path):
    plant(write(tmp_path, {"a.png": b"", "a.florence": "new"}), ["a.florence", "old", "new"])
    assert "set caption_extension" in tagloom("undo", tmp_path).err
    assert tagloom("undo", tmp_path, "--caption_extension", "florence").code == 0
    assert (tmp_path / "a.florence").read_text() == "old"


def pair(old, new):
    return [(f"{old}.png", f"{new}.png"), (f"{old}.txt", f"{new}.txt")]


@pytest.mark.parametrize(
    "renamed",
    [
        [("10_x", "5_x")],
        [("10_x", "z"), ("10_y", "10_x")],
        pair("c", "d"),
        pair("c", "10_y/moved"),
        [*pair("10_x/a", "10_x/t"), *pair("10_x/b", "10_x/a"), *pair("10_x/t", "10_x/b")],
        [("c.png", "d.png")],
    ],
    ids=["a folder", "a folder takes another's name", "an image", "moved", "two swap names", "without its caption"],
)
def test_undo_follows_what_was_renamed(tagloom, edited, twin, renamed):
    rename(edited, *renamed)
    rename(twin, *renamed)
    assert tagloom("undo", edited).code == 0
    assert everything(edited) == everything(twin)


@pytest.mark.parametrize("ending", [".txt", "_tags.txt", ".wd.txt"])
def test_a_caption_that_a_step_made_goes_under_its_new_name_too(tagloom, tmp_path, ending):
    write(tmp_path, {"a.png": b"1"})
    tagloom("edit", tmp_path, "--add_tags", "tram", "--caption_extension", ending)
    rename(tmp_path, ("a.png", "b.png"), (f"a{ending}", f"b{ending}"))
    assert tagloom("undo", tmp_path).code == 0
    assert everything(tmp_path) == {"b.png": b"1"}


def test_a_removed_image_gets_no_caption_and_a_retouched_one_is_undone(tagloom, edited, twin):
    for folder in (edited, twin):
        (folder / "c.png").unlink()
        (folder / "c.txt").unlink()
        write(folder, {"10_x/a.png": b"retouched"})
    assert "such as c.txt" in tagloom("undo", edited).out
    assert everything(edited) == everything(twin)
    assert "nothing to undo" in tagloom("undo", edited).err


def test_a_removed_folders_text_goes_to_no_other_folder(tagloom, tmp_path):
    kept = {"y/1.png": b"22", "y/1.txt": b"m", "y/local.yaml": b"tags: [tram]\n"}
    write(tmp_path, kept | {"x/1.png": b"1", "x/1.txt": "m, Anna", "x/local.yaml": "tags: [Anna, tram]\n"})
    tagloom("edit", tmp_path, "--remove_tags", "Anna")
    shutil.rmtree(tmp_path / "x")
    assert "caption of no image here" in tagloom("undo", tmp_path).err
    assert everything(tmp_path) == kept


def test_the_steps_follow_a_moved_dataset_and_neither_a_copy_nor_another(tagloom, edited, twin, tmp_path):
    assert "nothing to undo" in tagloom("undo", shutil.copytree(edited, tmp_path / "copy")).err
    moved = edited.rename(tmp_path / "moved")
    assert "nothing to undo" in tagloom("undo", write(tmp_path / "another", {"c.png": b"1", "c.txt": "m"})).err
    assert "removing" in last_step(str(moved)).title
    assert tagloom("undo", moved).code == 0
    assert everything(moved) == everything(twin)


def test_other_images_under_the_same_names_get_no_removed_text(tagloom, tmp_path):
    folder = write(tmp_path / "data", {"a.png": b"1", "a.txt": "m, Anna Schmidt"})
    tagloom("edit", folder, "--remove_tags", "Anna Schmidt")
    shutil.rmtree(folder)
    write(folder, {"a.png": b"another"})
    assert tagloom("undo", folder).code == 1
    assert everything(folder) == {"a.png": b"another"}


@pytest.mark.parametrize("command", [["edit", "--add_tags", "fog"], ["undo"]], ids=str)
@pytest.mark.parametrize("name", ["10_x/a.txt", "c.txt"])
def test_a_read_only_caption_stops_the_whole_step(tagloom, edited, command, name):
    (edited / name).chmod(stat.S_IREAD)
    before = everything(edited)
    result = tagloom(command[0], edited, *command[1:])
    (edited / name).chmod(stat.S_IREAD | stat.S_IWRITE)
    assert f"{Path(name)}: read-only" in result.err
    assert everything(edited) == before


@pytest.mark.parametrize("failing", ["os.fsync", "os.replace"], ids=["under the record", "under a caption"])
def test_a_full_disk_is_called_that(tagloom, tmp_path, monkeypatch, failing):
    replace = os.replace

    def fail(source, *target):
        if target and not str(target[0]).endswith(".txt"):
            return replace(source, *target)
        raise OSError(errno.ENOSPC, "No space left on device")

    write(tmp_path, {"a.png": b""})
    monkeypatch.setattr(failing, fail)
    said = tagloom("edit", tmp_path, "--add_tags", "fog").err
    assert "disk is full" in said
    assert "permissions" not in said
    assert everything(tmp_path) == {"a.png": b""}
