import math
import shutil
from importlib.util import find_spec

import pytest
import yaml
from kit import write
from PIL import Image
from taggers import write_colour_tagger, write_imagenet_tagger, write_photographs
from test_editing import contents

from tagloom.engine.dataset.editing.undo import last_step
from tagloom.engine.dataset.formats.reading import read_dataset
from tagloom.engine.settings import DatasetSettings
from tagloom.engine.settings.editing import TaggerSettings
from tagloom.engine.tagging.tagging import tag_images


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return write_colour_tagger(tmp_path_factory.mktemp("tagger"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "3_ohwx").mkdir()
    Image.new("RGB", (64, 64), "red").save(tmp_path / "IMG_1.png")
    Image.new("RGB", (64, 32), "blue").save(tmp_path / "IMG_2.png")
    Image.new("RGBA", (64, 64), (0, 255, 0, 0)).save(tmp_path / "3_ohwx" / "IMG_3.png")
    return write(tmp_path, {"IMG_2.txt": b"mine,  ^_^\r\n", "broken.png": b"\x89PNG"})


def captions(folder):
    return {path.stem: path.read_bytes().decode() for path in folder.rglob("*.txt")}


def test_only_missing_captions_are_filled_and_undo_removes_them(tagloom, folder, tagger):
    before = contents(folder)
    result = tagloom("tag", folder, "--tagger", tagger)
    assert "Tagged 2 of 4" in result.out
    assert "broken.png: not an image" in result.out
    assert captions(folder) == {"IMG_1": "red theme, ^_^\n", "IMG_2": "mine,  ^_^\r\n", "IMG_3": "ohwx, ^_^\n"}
    tagloom("undo", folder)
    assert contents(folder) == before


def test_appending_and_replacing_with_a_hosts_onnx_file(tagloom, folder, tagger, tmp_path_factory):
    host = tmp_path_factory.mktemp("host")
    write(
        host, {"wd.onnx": (tagger / "model.onnx").read_bytes(), "wd.csv": (tagger / "selected_tags.csv").read_bytes()}
    )
    tagloom("tag", folder, "--tagger", host, "--existing", "append", "--character_threshold", 0.6)
    assert captions(folder)["IMG_2"] == "mine,  ^_^,  blue theme,  ganyu (genshin)\r\n"
    tagloom("tag", folder, "--tagger", host / "wd.onnx", "--existing", "replace", "--threshold", 0.6)
    assert captions(folder)["IMG_2"] == "blue theme\r\n"


def test_confidences_become_weights_after_padding_with_white(tagloom, folder, tagger):
    tagloom("tag", folder, "--tagger", tagger, "--existing", "replace", "--weights")
    tags = yaml.safe_load((folder / "IMG_2.yaml").read_bytes())["tags"]
    half_blue = 1 / (1 + math.exp(1 - (2 * 255 - 2 * 127.5) / 100))
    assert tags == [{"tag": "blue theme", "weight": pytest.approx(half_blue, abs=0.005)}, {"tag": "^_^", "weight": 0.5}]
    assert read_dataset(DatasetSettings(folder)).examples[2].caption.weighted


def test_images_that_get_no_tag_are_counted(tagloom, folder, tagger):
    assert "For 2 of them it was sure of no tag" in tagloom("tag", folder, "--tagger", tagger, "--threshold", 1).out


@pytest.mark.windows
def test_a_stop_keeps_what_is_done(tmp_path, tagger):
    def watch(phase, done, total):
        if done == 3:
            raise KeyboardInterrupt

    folder = write_photographs(tmp_path / "photographs", 6)
    with pytest.raises(KeyboardInterrupt):
        tag_images(read_dataset(DatasetSettings(folder)), TaggerSettings(str(tagger)), watch)
    assert len(captions(folder)) == 3


@pytest.fixture
def answers(monkeypatch):
    """In place of the tagger's process, which takes seconds to start. An image's tag is its ending."""

    def job_answers(kind, settings, images, watch):
        for image in images:
            yield {"tags": {image.rpartition(".")[2]: 0.9, "hat": 0.5}}

    monkeypatch.setattr("tagloom.engine.tagging.tagging.job_answers", job_answers)


def tag_while(folder, meanwhile, **settings):
    def watch(phase, done, total):
        if done == 2:
            meanwhile()

    return tag_images(read_dataset(DatasetSettings(folder)), TaggerSettings(**settings), watch)


@pytest.mark.windows
def test_captions_are_on_the_disk_as_they_come_and_are_one_step(tagloom, tmp_path, answers):
    folder = write(tmp_path / "data", {f"{number}.png": b"" for number in range(4)})
    before = contents(folder)
    tag_while(folder, lambda: shutil.copytree(folder, tmp_path / "when the console closed"))
    assert captions(tmp_path / "when the console closed") == {"0": "png, hat\n", "1": "png, hat\n"}
    with last_step(str(folder)).record.open("ab") as record:  # as a kill leaves it
        record.write(b'"tagging 5 images"\n[["4.txt", nu')
    assert tagloom("undo", folder).out == "Undone: tagging 4 images\n"
    assert contents(folder) == before


@pytest.mark.windows
@pytest.mark.parametrize("existing", ["append", "replace"])
def test_what_changes_meanwhile_costs_only_its_own_tags(tmp_path, answers, existing):
    def meanwhile():
        write(tmp_path, {"0.txt": "mine", "2.txt": "mine", "3.txt": "mine", "4.yaml": "tags: [mine]"})
        (tmp_path / "5.png").unlink()

    write(tmp_path, {f"{number}.png": b"" for number in range(7)} | {"3.txt": "old"})
    said = tag_while(tmp_path, meanwhile, existing=existing)
    assert captions(tmp_path) == {"0": "mine", "1": "png, hat\n", "2": "mine", "3": "mine", "6": "png, hat\n"}
    assert said.count("Not tagged") == 4


@pytest.mark.windows
def test_an_edit_during_tagging_is_a_step_between(tagloom, tmp_path, answers):
    write(tmp_path, {f"{number}.png": b"" for number in range(4)})
    tag_while(tmp_path, lambda: tagloom("edit", tmp_path, "--remove_tags", "hat"))
    left = []
    for _ in range(3):
        assert tagloom("undo", tmp_path).code == 0
        left.append(sorted(captions(tmp_path).values()))
    assert left == [["png\n"] * 2, ["png, hat\n"] * 2, []]


@pytest.mark.parametrize("existing", ["keep", "append", "replace"])
def test_a_file_names_caption_stays_ahead_of_the_tags(tagloom, tmp_path, answers, existing):
    write(tmp_path, {"ohwx woman, hat (2).png": b"", "IMG_7.png": b""})
    for _ in range(2):  # ComfyUI tags again whenever the folder changes
        tagloom("tag", tmp_path, "--existing", existing)
        assert captions(tmp_path) == {"ohwx woman, hat (2)": "ohwx woman, hat, png\n", "IMG_7": "png, hat\n"}


@pytest.mark.windows
@pytest.mark.parametrize("flags", [[], ["--weights"]], ids=str)
def test_images_of_one_name_get_a_caption_each(tagloom, tmp_path, answers, flags):
    write(tmp_path, {"1.jpg": b"", "1.webp": b"", "2.jpg": b"", "2.webp": b"", "2.txt": "both"})
    before = contents(tmp_path)
    said = tagloom("tag", tmp_path, "--existing", "append", *flags).out
    found = {example.name: example.caption.pieces for example in read_dataset(DatasetSettings(tmp_path)).examples}
    assert found == {"1.jpg": ["jpg", "hat"], "1.webp": ["webp", "hat"], "2.jpg": ["both"], "2.webp": ["both"]}
    assert "named like 1.jpg." in said
    assert said.count("shares 2.txt") == 2
    tagloom("undo", tmp_path)
    assert contents(tmp_path) == before


def test_a_wrong_tagger_is_named_and_nothing_is_written(tagloom, folder, tmp_path_factory):
    before = contents(folder)
    assert "no tagger" in tagloom("tag", folder, "--tagger", tmp_path_factory.mktemp("empty")).err
    assert contents(folder) == before


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("timm"), reason="needs timm")
def test_a_pretrained_timm_classifier_names_what_photographs_show(tagloom, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    tagger = write_imagenet_tagger(tmp_path / "tagger")
    folder = write_photographs(tmp_path / "photographs", 2)
    assert tagloom("tag", folder, "--tagger", tagger, "--threshold", 0.05).code == 0
    found = captions(folder)
    assert "cat" in found["IMG_0000"] or "tabby" in found["IMG_0000"]
    assert "espresso" in found["IMG_0001"]
