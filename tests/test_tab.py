"""The standalone tab, in a real browser."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import tab_driver
import yaml
from kit import IMAGE, NEEDS_BROWSER, TAGLOOM, browser_page, free_port, listening, wait_for, write
from playwright.sync_api import expect
from taggers import write_colour_tagger, write_imagenet_tagger, write_photographs

from tagloom.engine.report.report import Report
from tagloom.engine.runs.run import Run
from tagloom.engine.settings import SETTINGS, schema
from tagloom.engine.settings.editing import EditSettings, TaggerSettings

pytestmark = NEEDS_BROWSER


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@contextmanager
def serving(runs):
    port = free_port()
    with subprocess.Popen([*TAGLOOM, "ui", "--port", str(port), "--runs", runs], cwd=runs.parent) as server:
        try:
            wait_for(lambda: listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def address(runs, cache):
    with serving(runs) as address:
        yield address


@pytest.fixture
def tab(address):
    with browser_page(address) as page:
        yield tab_driver.Tab(page)


@pytest.mark.slow
def test_the_preview_equals_the_command_lines(tab, tagloom, data):
    tab_driver.preview(tab, tagloom, data)


@pytest.mark.slow
def test_editing_and_saving(tab, tagloom, tmp_path):
    tab_driver.edit(tab, tagloom, tmp_path)


@pytest.mark.slow
@pytest.mark.long_in_browser
def test_photographs_are_tagged_cleaned_given_a_trigger_and_trained(tab, tmp_path, models, monkeypatch):
    folder = write_photographs(tmp_path / "photographs", 40)
    if find_spec("timm"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        tagger, tag = write_imagenet_tagger(tmp_path / "tagger"), "espresso"
    else:
        tagger, tag = write_colour_tagger(tmp_path / "tagger"), "blue theme"
    tab_driver.tag_clean_and_train(tab, folder, tagger, models["sd15"], tag)


@pytest.mark.slow
@pytest.mark.long_in_browser
def test_unsaved_text_outlives_next_and_load_and_next_follows_the_filter(tab, tmp_path):
    texts = {"a": "m, cat", "b": "m, dog", "c": "m; x, cat"}
    write(
        tmp_path, {f"10_ohwx/{n}.png": IMAGE for n in texts} | {f"10_ohwx/{n}.txt": text for n, text in texts.items()}
    )
    tab.load(tmp_path, "3 images at")
    expect(tab["gallery"]).not_to_contain_text("10_ohwx")
    tab.fill(find="cat")
    expect(tab["paging"]).to_contain_text("2 of 3")
    tab.press("Captions")
    tab.press("Edit this caption")
    expect(tab.field("tags")).to_have_value("cat")
    expect(tab["tags"]).to_contain_text("green eyes * 3")
    tab.fill(tags="cat\nunsaved")
    tab["load"].click()
    tab["next"].click()
    expect(tab["preview"]).to_contain_text("c.png")
    expect(tab["unsaved"]).to_contain_text("a.png")
    tab["previous"].click()
    expect(tab.field("tags")).to_have_value("cat\nunsaved")
    write(tmp_path, {"10_ohwx/a.txt": "m, cat, elsewhere"})
    tab["revert"].click()
    expect(tab["preview"]).to_contain_text("elsewhere")
    tab["next"].click()
    expect(tab.field("main")).to_have_value("m; x")
    tab.press("Dataset")
    tab.press("Reading files")
    tab.fill(caption_separator=";")
    tab.press("Captions")
    expect(tab.field("tags")).to_have_value("x, cat")


@pytest.mark.slow
@pytest.mark.long_in_browser
def test_a_broken_yaml_file_is_mended_and_all_warnings_can_be_opened(tab, tmp_path):
    write(tmp_path, {f"IMG_{n}.png": IMAGE for n in range(7)} | {"A.png": IMAGE, "A.yaml": "tags:\n- weight: 2\n"})
    tab.load(tmp_path, "A.yaml, line 2")
    expect(tab["report"]).not_to_contain_text(str(tmp_path))
    tab["report"].get_by_text("And 4 more like that").first.click()
    expect(tab["report"].get_by_text("IMG_6.png").first).to_be_visible()
    tab.choose("problem", "broken captions")
    expect(tab["gallery"].locator("img")).to_have_count(1)
    tab["gallery"].locator("img").click()
    expect(tab["preview"]).to_contain_text("has no 'tag:'")
    tab.press("Edit this caption")
    expect(tab.field("source")).to_have_value("tags:\n- weight: 2\n")
    tab.fill(source="tags:\n- tag: hat\n  weight: 2\n")
    tab["save"].click()
    expect(tab["preview"]).to_contain_text("A.png (1 of 8)")
    expect(tab.field("tags")).to_have_value("hat * 2")


@pytest.mark.slow
def test_train_reload_stop_resume_and_extend(tab, runs, data, models):
    tab_driver.train(tab, runs, data, 100, models["sd15"])


@pytest.mark.slow
@pytest.mark.long_in_browser
def test_the_demo_takes_two_buttons(tab, runs):
    tab["demo"].click()
    expect(tab["report"]).to_contain_text("56 images at 64 px")
    tab.press("Train")
    expect(tab["length"]).to_contain_text("rank 8")
    expect(tab.field("steps")).to_have_value("300")
    tab.fill(steps=3)
    tab["train"].click()
    expect(tab["status"]).to_contain_text(f"Saved as {runs / 'my_model'}")
    expect(tab["pictures"].locator("img")).to_have_count(8)
    tab.fill(model=runs / "another")
    expect(tab["length"]).to_contain_text("rank 16")
    expect(tab.field("steps")).to_have_value("3")


@pytest.mark.slow
@pytest.mark.long_in_browser
def test_the_scratch_box_needs_no_dataset(tab):
    tab.press("Captions")
    tab.press("Try any caption, without a dataset")
    tab.fill(scratch="main_prompt: a tram\ntags:\n- tag: last\n  weight: 0\n- tag: red")
    tab.shows(["a tram, red, last"] * 3, "tried")
    tab.fill(scratch="tags:\n- weight: 1")
    expect(tab["tried"]).to_contain_text("line 2: this entry has no 'tag:'")


@pytest.mark.slow
def test_captions_stay_text_and_errors_are_plain_words(tab, tmp_path):
    files = {"a.png": (2000, 1000), "a.txt": '<b id="bold">x</b>, "><i id="bold">', "b&amp;.png": b"\x89PNG"}
    tab.load(write(tmp_path, files), "b&amp;.png: not an image")
    expect(tab["gallery"].locator("img")).to_have_count(2)
    wait_for(lambda: tab["gallery"].locator("img").first.evaluate("(image) => image.naturalWidth") == 192, 20)
    tab.choose("problem", "broken images")
    expect(tab["gallery"].locator("img")).to_have_count(1)
    expect(tab["gallery"]).to_contain_text("Broken: b&amp;.png")
    tab.press("Captions")
    for view in ("preview", "chances", "exposure"):
        expect(tab[view]).to_contain_text('<i id="bold">')
    assert tab.page.locator("#bold").count() == 0
    tab.load(tmp_path / "nowhere", "no such folder")
    tab.press("Train")
    tab.fill(name="../escape")
    tab["train"].click()
    expect(tab["status"]).to_contain_text("cannot name a file")


@pytest.mark.slow
@pytest.mark.long_in_browser
def test_an_image_that_is_listed_twice_shows_both_of_its_draws(tab, tagloom, tmp_path):
    row = '{"file_name": "a.png", "text": "m, a, b, c, d, e, f"}\n'
    tab.load(write(tmp_path, {"a.png": IMAGE, "metadata.jsonl": row * 2}), "2 images")
    tab.press("Captions")
    tab.tick("shuffle_tags")
    first, second = tagloom("captions", tmp_path, "--shuffle_tags", "--json").records
    assert first["caption"] != second["caption"]
    for number, record in enumerate((first, second), 1):
        tab.fill(image=number)
        tab.shows([record["caption"]])


def load_settings(tab, path):
    tab.press("Train")
    tab.press("Settings file or recipe")
    with tab.page.expect_file_chooser() as chooser:
        tab["import"].click()
    chooser.value.set_files(path)


@pytest.mark.slow
def test_settings_load_from_and_save_to_the_command_lines_file(tab, tagloom, tmp_path, runs, data, models):
    stored = {"data": str(data), "model": str(models["sd15"]), "trigger": "no", "max_tokens": 9, "shuffle_tags": True}
    stored |= {"preset": "style", "learning_rate": 2e-5, "optimizer": "adafactor", "samples": False, "steps": 7}
    stored |= {"sample_prompts": "one\ntwo: 猫", "mode": "lora", "out": str(runs / "tram")}
    write(tmp_path, {"in.yaml": yaml.safe_dump(stored)})
    load_settings(tab, tmp_path / "in.yaml")
    expect(tab["length"]).to_contain_text("rank 32: 7 steps")
    tab["export"].click()
    link = tab["file"].locator("a")
    write(tmp_path, {"out.yaml": tab.page.request.get(link.evaluate("(a) => a.href")).body()})
    assert yaml.safe_load((tmp_path / "out.yaml").read_bytes()) == stored
    assert tagloom("captions", "--config", tmp_path / "out.yaml", "--json").records[0]["caption"].startswith("no, ")
    tab.fill(steps=8)
    expect(tab["file"]).to_be_hidden()
    tab.wait_for(lambda: '"8"' in tab.page.evaluate("sessionStorage.tagloom"))
    tab.page.reload()
    tab.press("Train")
    expect(tab["length"]).to_contain_text("rank 32: 8 steps")
    expect(tab.field("name")).to_have_value("tram")
    tab["preset"].locator("input[value=full]").check()
    expect(tab["length"]).to_contain_text("full fine-tune")
    tab["preset"].locator("input[value=character]").check()
    expect(tab["length"]).to_contain_text("LoRA of rank 16")
    tab.fill(steps="1.000")
    expect(tab["length"]).to_contain_text("digits alone")


def test_no_help_text_holds_what_gradio_takes_for_emphasis():
    for setting in (*SETTINGS.values(), *schema(EditSettings, TaggerSettings).values()):
        assert not re.search(r"\*.+\*|(?<!\w)_.+_(?!\w)|`", setting.help)


@pytest.mark.slow
def test_a_folder_is_picked_by_clicking(tab, tmp_path):
    tab.fill(data=write(tmp_path, {"cats/a cat.png": IMAGE}))
    tab["data_browse"].click()
    tab["data_entries"].get_by_text("cats/").click()
    expect(tab.field("data")).to_have_value(str(tmp_path / "cats"))
    expect(tab["data_entries"]).to_contain_text(f"In {tmp_path / 'cats'}")
    tab["data_entries"].get_by_text("Up").click()
    expect(tab.field("data")).to_have_value(str(tmp_path))


@pytest.mark.slow
@pytest.mark.long_in_browser
def test_runs_are_told_truly_after_a_kill_a_restart_and_a_move_and_are_reported_on(tmp_path):
    runs = tmp_path / "runs"
    with serving(runs) as address, browser_page(address) as page:
        tab = tab_driver.Tab(page)
        tab["demo"].click()
        expect(tab["report"]).to_contain_text("56 images")
        write(runs / "tagloom-demo" / "data", {"zib/02.txt": "a zib, blue, large, black background"})
        tab.press("Train")
        tab.fill(name="zib", steps=150)
        tab["train"].click()
        tab.wait_for(Run(runs / "zib").states)
        worker = tab_driver.suspend_worker(Run(runs / "zib"))
        tab.press("Runs")
        expect(tab["history"]).to_contain_text("Training now")
        worker.kill()
        expect(tab["history"]).to_contain_text(re.compile("Stopped at step (50|100) of 150.*killed"))
    with serving(runs) as address, browser_page(address) as page:
        tab = tab_driver.Tab(page)
        tab.press("Train")
        tab.fill(name="zib")
        expect(tab["length"]).to_contain_text(re.compile("from step 0, as zib-2. zib stopped at step"))
        expect(tab["resume"]).to_contain_text("Resume zib")
        tab["resume"].click()
        expect(tab["status"]).to_contain_text("Finished at step 150")
        expect(tab["pictures"].locator(".tagloom-samples > div").first).to_contain_text("Step 150 · saveda zib, red")

        tab.press("Runs")
        tab["measure"].click()
        expect(tab["measuring"]).to_contain_text("zib: Measuring")
        tab["stop_measuring"].click()
        expect(tab["measuring"]).to_contain_text("Stopped.")
        tab.press("How much is measured")
        tab.fill(passes=5000)
        tab["measure"].click()
        expect(tab["learned"]).to_contain_text("The best save is step")
        expect(tab.field("model_step")).to_have_value(re.compile("best"))
        tab["send"].click()
        link = tab["download"].locator("a")
        best = Report.read(Run(runs / "zib")).best.step
        body = tab.page.request.get(link.evaluate("(a) => a.href")).body()
        assert body == Run(runs / "zib").save_of(best).read_bytes()
        tab.choose("model_step", "step 50")
        expect(tab["sent"]).not_to_contain_text("Saved")
        expect(tab["suspects"].locator("img").first).to_be_visible()
        tab["suspects"].locator("img").first.click()
        expect(tab.field("tags")).to_have_value("blue\nlarge\nblack background")
        expect(tab.field("tags")).to_be_visible()

        shutil.copytree(runs / "zib", runs / "renamed")
        (runs / "renamed" / "zib.safetensors").unlink()
        tab.press("Runs")
        tab.choose("other", "renamed")
        expect(tab["history"]).to_contain_text("renamedFinished at step 150. Its result was moved")
        expect(tab["history"].locator("svg")).to_have_count(2)


@pytest.mark.slow
@pytest.mark.long_in_browser
def test_what_is_typed_wins_over_a_recipes_folded_settings(tab, tmp_path, runs, data):
    write(tmp_path, {"r.toml": "network_dim = 2\nmax_train_epochs = 1\nresolution = 64"})
    write(runs, {"taken/file": ""})
    tab.load(data)
    load_settings(tab, tmp_path / "r.toml")
    expect(tab["filed"]).to_contain_text("The settings are loaded")
    tab.fill(steps=500, name="taken")
    expect(tab["length"]).to_contain_text("500 steps")
    tab.press("Training")
    tab.fill(resolution=128)
    expect(tab["length"]).to_contain_text("at 128 px")
    tab.press("Image sizes")
    expect(tab.field("fixed_size")).to_have_value("")
    tab["export"].click()
    saved = yaml.safe_load(tab.page.request.get(tab["file"].locator("a").evaluate("(a) => a.href")).body())
    assert (saved["resolution"], saved.get("fixed_size")) == (128, None)
    assert saved["out"] == str(runs / "taken-2")
