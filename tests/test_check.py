import csv
import os
import shutil
import struct
import subprocess
import sys
import zlib
from collections import defaultdict

import pytest
from kit import IMAGE, TAGLOOM, write

from tagloom.engine.demo.dataset import write_dataset

LONG = ", ".join(f"tag {number}" for number in range(30))


def test_one_report_names_every_kind_of_trouble(tagloom, tmp_path):
    files = {f"t/{name}.png": IMAGE for name in "abcdefg"}
    files |= {f"t/{name}.txt": f"photo of ohwx {name}, long hair" for name in "abcd"}
    files |= {"t/e.txt": "photo of a woman, long_hair", "t/f.txt": f"ohwx, {LONG}", "t/g.txt": "ohwx " * 80}
    files |= {"IMG_0042.jpg": IMAGE, "tiny dot.png": (20, 20), "lost.txt": "x", "broken.png": b"?", "empty.png": IMAGE}
    files |= {"empty.txt": "", "bad.png": IMAGE, "bad.yaml": "multiply: x", "old.png": IMAGE}
    write(tmp_path, files | {"old.txt": {"text": "café", "encoding": "cp1252"}})
    shutil.copy(tmp_path / "t" / "a.png", tmp_path / "twin.png")
    result = tagloom("check", tmp_path, "--resolution", 64, "--max_tokens", 75, "--json")
    (report,) = result.records
    problems = report["errors"] + report["warnings"]
    assert (result.code, len(report["errors"])) == (1, 2)
    assert all(problem["cause"] and problem["remedy"] for problem in problems)
    assert sorted((problem["kind"], os.path.basename(problem["file"])) for problem in problems) == [
        ("bad_file", "bad.yaml"),
        ("broken_image", "broken.png"),
        ("camera_name", "IMG_0042.jpg"),
        ("duplicate", "twin.png"),
        ("empty", "empty.txt"),
        ("missing_trigger", "e.png"),
        ("not_unicode", "old.txt"),
        ("orphan", "lost.txt"),
        ("over_limit", "f.png"),
        ("over_limit", "g.png"),
        ("small_image", "tiny dot.png"),
        ("spelling", "e.png"),
    ]
    readable = tagloom("check", tmp_path, "--resolution", 64, "--max_tokens", 75).out
    assert all(problem["file"] in readable and problem["remedy"] in readable for problem in problems)
    mended = tagloom("check", tmp_path, "--json", "--skip_bad_files", "--trigger", "ohwx", "--underscores_to_spaces")
    assert mended.code == 0
    assert not {"spelling", "missing_trigger"} & {problem["kind"] for problem in mended.records[0]["warnings"]}


def test_a_clean_dataset_gets_its_buckets_crop_loss_and_steps(tagloom, tmp_path):
    write(tmp_path, {"3_cat/a.png": (512, 512), "3_cat/b.png": (540, 512), "a wide dog.png": (640, 384)})
    result = tagloom("check", tmp_path, "--batch_size", 4, "--json")
    loss = 1 - 512 / 540
    assert result.code == 0
    assert result.records[0] == {
        "images": 3,
        "captioned_by_name": 1,
        "resolution": 512,
        "batch_size": 4,
        "steps_per_epoch": 3,
        "folders": [{"folder": ".", "images": 1, "repeats": 1}, {"folder": "3_cat", "images": 2, "repeats": 3}],
        "buckets": [{"width": 512, "height": 512, "images": 2}, {"width": 640, "height": 384, "images": 1}],
        "crop_loss": {"mean": pytest.approx(loss / 3), "max": pytest.approx(loss)},
        "errors": [],
        "warnings": [],
    }


def huge_png():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 15_000, 14_000, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" * 10**6)) + chunk(b"IEND", b"")


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="caps memory as Linux does")
def test_each_limit_is_refused_under_a_memory_cap(tmp_path):
    import resource

    laughs = "a: &a [x, x]\n" + "".join(
        f"{chr(98 + n)}: &{chr(98 + n)} [{f'*{chr(97 + n)}, ' * 9}x]\n" for n in range(20)
    )
    files = {
        "huge.png": huge_png(),
        "tags.txt": "a," * 400_000,
        "alias.yaml": laughs,
        "big.txt": "",
        "s/metadata.csv": "",
    }
    write(tmp_path, files | dict.fromkeys(["tags.png", "alias.png", "big.png", "vast.bmp"], IMAGE))
    for name in ("big.txt", "s/metadata.csv", "vast.bmp"):
        os.truncate(tmp_path / name, 8 << 30)
    result = subprocess.run(
        [*TAGLOOM, "check", tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20)),
    )
    assert (result.returncode, result.stderr) == (1, "")
    for words in (
        "huge.png: larger than 200 mega",
        "tags.txt: more than 2,000",
        "alias.yaml, line 1",
        "vast.bmp: larger than 1000 MB",
        "big.txt: larger than 1 MB",
        "metadata.csv: larger than 500 MB",
    ):
        assert words in result.stdout


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--shuffle_tags", "--keep_tags", 1, "--seed", 4],
        ["--shuffle_tags", "--tag_dropout", 0.2, "--caption_dropout", 0.1, "--balanced_order"],
        ["--one_line", "--wildcards"],
    ],
)
def test_exposure_equals_a_count_over_the_preview(tagloom, tmp_path, flags):
    files = {"a.txt": f"m, x, {LONG}, x", "s/b.txt": "m, tag 29, {p|q}\nm, y", "s/multiply.txt": "2.5"}
    write(
        tmp_path,
        files | dict.fromkeys(["a.png", "s/b.png", "c.png"], b"no pixels") | {"c.yaml": "main_prompt: m\ntags: [x, z]"},
    )
    flags = [tmp_path, "--epochs", 40, "--max_tokens", 30, "--json", *flags]
    draws, owners, positions = tagloom("captions", *flags).records, defaultdict(set), defaultdict(list)
    for draw in draws:
        tags = draw["caption"].split(", ")[1:]
        for tag in {*tags, *draw["dropped"]}:
            owners[tag].add(draw["image"])
            positions[tag] += [tags.index(tag) + 1] if tag in tags else []
    assert {record["tag"]: record for record in tagloom("exposure", *flags).records} == {
        tag: {
            "tag": tag,
            "images": len(images),
            "seen": len(positions[tag]) / sum(draw["image"] in images for draw in draws),
            "mean_position": sum(positions[tag]) / len(positions[tag]) if positions[tag] else None,
        }
        for tag, images in owners.items()
    }


@pytest.mark.parametrize(
    ("files", "flags", "setting"),
    [
        ({"a.txt": f"m, {LONG}"}, ["--max_tokens", 75], "Turn on shuffle_tags"),
        ({"a.txt": f"m, {LONG}"}, ["--shuffle_tags", "--max_tokens", 20], "Turn on balanced_order"),
        ({"a.txt": "m m m m, tag 29, b"}, ["--shuffle_tags", "--max_tokens", 7], "does not fit behind the main"),
        ({"a.txt": "m, k, tag 29"}, ["--shuffle_tags", "--keep_tags", 1, "--max_tokens", 6], "does not fit behind"),
        ({"a.txt": "m m m m, b, tag 29"}, ["--max_tokens", 8], "Turn on shuffle_tags"),  # it would just fit
        ({"a.txt": "m, tag 29"}, ["--tag_dropout", 0.9], "Lower tag_dropout"),
        ({"a.txt": "m, tag 29", "a.yaml": "max_caption_length: 3"}, [], "raise max_caption_length"),
        (
            {"a.txt": f"m, {LONG}"},
            ["--shuffle_tags", "--tag_weights", "tag 29: 0", "--max_tokens", 75],
            "Its weight is 0",
        ),
    ],
)
def test_the_readable_view_leads_with_rare_tags_and_their_remedy(tagloom, tmp_path, files, flags, setting):
    lead = tagloom("exposure", write(tmp_path, files | {"a.png": IMAGE}), *flags).out.partition("Counted over")[0]
    assert "tag 2" in lead
    assert setting in lead


def test_the_csv_keeps_tags_as_text_and_replaces_no_file(tagloom, tmp_path):
    write(tmp_path, {"d/a.png": IMAGE, "d/a.txt": "m, =_=, +_+, @_@, -_-, 16:9, 1girl, 猫"})
    arguments = ("exposure", tmp_path / "d", "--csv", tmp_path / "tags.csv")
    assert tagloom(*arguments).code == 0
    with (tmp_path / "tags.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["tag"] for row in csv.DictReader(file)} == {"'=_=", "'+_+", "'@_@", "'-_-", "'16:9", "1girl", "猫"}
    assert "nothing is overwritten" in tagloom(*arguments).err


@pytest.mark.parametrize("files", [{"a.png": b"?"}, {"a.png": IMAGE, "a.yaml": "[:"}])
def test_a_dataset_with_nothing_usable_still_gets_its_report(tagloom, tmp_path, files):
    result = tagloom("check", write(tmp_path, files), "--json")
    assert (result.code, result.records[0]["images"], len(result.records[0]["errors"])) == (1, 0, 1)


def test_training_shows_the_check_first(tagloom, tmp_path, models):
    write(tmp_path, {"data/3_cat/a.png": IMAGE, "data/lost.txt": "x"})
    result = tagloom(
        "train", "--data", tmp_path / "data", "--model", models["sd15"], "--out", tmp_path / "run", "--epochs", 1
    )
    assert result.err.index("lost.txt") < result.err.index("3_cat/: 1 images x 3") < result.err.index("sd15,")
    assert "Finished at step 3" in result.out


def test_the_demos_dataset_raises_no_warning(tagloom, tmp_path):
    write_dataset(tmp_path / "data")
    assert tagloom("check", tmp_path / "data", "--resolution", 64, "--json").records[0]["warnings"] == []


def test_tags_that_only_spaces_separate_are_named(tagloom, tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.txt": "1girl long_hair solo wet_street red_hat"})
    assert "Set caption_separator to a space" in tagloom("check", tmp_path).out
    assert "Warnings: 0" in tagloom("check", tmp_path, "--resolution", 64, "--caption_separator", " ").out
