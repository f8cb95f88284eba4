"""Using the tab as a person would. The standalone tab and the one in a webui go through the same steps."""

import re

import psutil
import yaml
from kit import IMAGE, wait_for, write
from playwright.sync_api import expect

from tagloom.engine.jobs.events import EventReader
from tagloom.engine.runs.run import Run

expect.set_options(timeout=400_000)  # a report on two busy cores takes minutes


def _settled(widget):
    """Gradio 6 resets a widget in the frames after it first shows. No person is that quick, but a script is."""
    widget.wait_for()
    widget.page.evaluate(
        "async () => { for (let frame = 0; frame < 4; frame++) await new Promise(requestAnimationFrame) }"
    )
    return widget


class Tab:
    def __init__(self, page, in_webui=False):
        self.page, self.in_webui = page, in_webui
        self.enter()

    def enter(self):
        if self.in_webui:
            self.page.get_by_role("tab", name="Tagloom").or_(
                self.page.locator("#tabs > .tab-nav button", has_text="Tagloom")
            ).click()
        expect(self["load"]).to_be_visible()

    def __getitem__(self, name):
        return self.page.locator(f"#tagloom-{name}").first

    def field(self, name):
        return self[name].locator("input, textarea").first

    def fill(self, **values):
        for name, value in values.items():
            _settled(self.field(name)).fill(str(value))

    def tick(self, name):
        _settled(self[name].locator("input[type=checkbox], input[value=on]").first).check()

    def press(self, words):
        """A panel's name, or a folded group's."""
        pattern = re.compile(rf"^\s*{words}\s*▼?\s*$")
        buttons = self["panels"].locator("button:visible:not([tabindex='-1']), .label-wrap:visible")
        _settled(buttons.filter(has_text=pattern).first).click()

    def choose(self, name, option):
        """Gradio 3 empties an open list when its choices arrive, so it is opened again until they are there."""
        entry = self.page.get_by_role("option", name=option).or_(self[name].locator("li", has_text=option)).first

        def is_listed():
            self.field(name).blur()
            self.page.wait_for_timeout(300)
            _settled(self.field(name)).click()
            self.page.wait_for_timeout(500)
            return entry.is_visible()

        wait_for(is_listed)
        entry.click()

    def wait_for(self, condition):
        """The page's requests only pass while Playwright is being called."""
        wait_for(lambda: self.page.wait_for_timeout(20) or condition(), 400)

    def load(self, data, words="images"):
        self.press("Dataset")
        self.fill(data=data)
        self["load"].click()
        expect(self["report"]).to_contain_text(words)

    def shows(self, captions, within="preview"):
        for number, caption in enumerate(captions):
            expect(self[within].locator(".tagloom-draw [title]").nth(number)).to_have_attribute("title", caption)


def preview(tab, tagloom, data):
    def assert_shows(row, *flags):
        tab.shows(
            record["caption"] for record in tagloom("captions", data, "--json", "--epochs", 3, *flags).records[row::12]
        )

    tab.load(data, "12 images at")
    tab.fill(find="Yellow, black_background")
    expect(tab["paging"]).to_contain_text("3 of 12 images")
    expect(tab["gallery"].locator("img")).to_have_count(3)
    tab["gallery"].locator("img").nth(1).click()
    expect(tab["preview"]).to_contain_text("yellow_circle.png (11 of 12)")
    assert_shows(10, "--preset", "character")
    tab["shuffle_tags"].locator("input[value=off]").check()
    assert_shows(10)
    tab.tick("shuffle_tags")
    assert_shows(10, "--shuffle_tags")
    tab.fill(epoch=3, max_tokens=8)
    tab["next"].click()
    assert_shows(11, "--shuffle_tags", "--epoch", 3, "--max_tokens", 8)
    expect(tab["preview"].locator(".tagloom-limit").first).to_be_visible()
    expect(tab["preview"]).to_contain_text("yellow ×4")
    expect(tab["chances"].locator(".tagloom-share").first).to_contain_text("yellow")
    expect(tab["exposure"]).to_contain_text("in under 50% of draws")
    tab.press("Trigger and tag rules")
    tab.fill(trigger="ohwx")
    assert_shows(11, "--shuffle_tags", "--epoch", 3, "--max_tokens", 8, "--trigger", "ohwx")


def edit(tab, tagloom, folder):
    write(folder, {"a.png": IMAGE, "a.txt": "a cat, hat", "global.yaml": "tags: [shared]"})
    tab.load(folder, "1 image at")
    tab.press("Captions")
    tab.press("Edit this caption")
    expect(tab.field("tags")).to_have_value("hat")
    expect(tab["inherited"]).to_contain_text("shared")
    tab.fill(main="a dog", tags="scarf * 2,5\nhat")
    write(folder, {"a.txt": "a cat, hat, bell"})
    tab["save"].click()
    expect(tab["saved"]).to_contain_text("changed on disk")
    tab["revert"].click()
    expect(tab.field("tags")).to_have_value("hat\nbell")
    tab.fill(main="a dog", tags="scarf * 2,5\nhat")
    tab["save"].click()
    expect(tab["saved"]).to_contain_text("now shuffled by weight")
    expect(tab.field("tags")).to_have_value("scarf * 2.5\nhat")
    tags = [{"tag": "scarf", "weight": 2.5}, {"tag": "hat"}]
    assert yaml.safe_load((folder / "a.yaml").read_bytes()) == {
        "main_prompt": "a dog",
        "use_keep_tags": True,
        "tags": tags,
    }
    assert not (folder / "a.txt").exists()
    tab.shows(
        record["caption"] for record in tagloom("captions", folder, "--json", "--epochs", 3, "--shuffle_tags").records
    )


def tag_clean_and_train(tab, folder, tagger, model, tag):
    """From 40 photographs without captions. The tagger gives `tag` to some of them."""

    def captions():
        return [path.read_text() for path in sorted(folder.glob("*.txt"))]

    tab.load(folder, "40 images at")
    tab.press("Write captions with a tagger")
    tab.fill(tagger=tagger, threshold=0.03)
    tab["tag"].click()
    expect(tab["tagging"]).to_contain_text("Tagged 40 of 40")
    tagged = captions()
    count = sum(tag in caption.strip().split(", ") for caption in tagged)
    tab.press("All their tags")
    tab["picked"].locator("label", has_text=re.compile(rf"^\s*{tag} · {count}\s*$")).click()
    expect(tab["paging"]).to_contain_text(f"{count} of 40 images")
    tab.press("Edit the shown images")
    tab.fill(edit_rename_tags=f"{tag} -> renamed")
    expect(tab["apply"]).to_contain_text(f"Change {count} images")
    assert captions() == tagged
    tab["apply"].click()
    expect(tab["paging"]).to_contain_text("40 of 40 images")
    expect(tab["picked"]).to_contain_text(f"renamed · {count}")
    expect(tab["undo"]).to_contain_text("renaming")
    tab["undo"].click()
    expect(tab["undo"]).to_contain_text("tagging 40 images")
    assert captions() == tagged
    tab.fill(edit_trigger="ohwx", edit_remove_tags=tag)
    expect(tab["apply"]).to_contain_text("Change 40 images")
    tab["apply"].click()
    expect(tab["picked"]).to_contain_text("ohwx · 40")
    assert all(caption.startswith("ohwx") and tag not in caption.strip().split(", ") for caption in captions())
    tab.press("Train")
    tab.fill(model=model, name="photographs", steps=2)
    expect(tab["length"]).to_contain_text("40 images")
    tab["train"].click()
    expect(tab["status"]).to_contain_text("Saved as")


def suspend_worker(run):
    """Or a short run could end before a busy browser has shown it."""
    worker = next(one for one in psutil.process_iter(["cmdline"]) if str(run.folder) in (one.info["cmdline"] or ()))
    worker.suspend()
    return worker


def train(tab, runs, data, steps, model=None):
    """With a reload, a stop, a resume and an extension. Returns the run."""
    run = Run(runs / "shapes")
    tab.load(data, "12 images at")
    tab.press("Train")
    for group in ("Training", "Optimizer", "Samples and validation", "Saving"):
        tab.press(group)
    tab.fill(
        name="shapes",
        resolution=64,
        learning_rate="3e-3",
        sample_steps=1,
        validation_images=1,
        save_every=steps // 2,
        steps=steps,
    )
    if model:
        tab.fill(model=model)
    expect(tab["length"]).to_contain_text(f"rank 16: {steps} steps")
    tab["train"].click()
    events = EventReader(run.events)
    tab.wait_for(lambda: events.read().seconds_per_step)
    worker = suspend_worker(run)
    try:
        expect(tab["status"]).to_contain_text(re.compile(rf"Training \d+ / {steps}.*loss.*s/step.*left"))
        tab["stop"].click()
        tab.wait_for(run.stop_request.exists)
    finally:
        worker.resume()
    expect(tab["status"]).to_contain_text("Press Resume")
    assert 0 < run.latest_state().step < steps
    tab["resume"].click()
    expect(tab["status"]).not_to_contain_text("Press Resume")
    tab.page.reload()
    tab.enter()
    tab.press("Train")
    expect(tab["status"]).to_contain_text(re.compile(r"Saved as .*shapes\.safetensors"))
    expect(tab["status"].locator("svg")).to_contain_text("validation")
    expect(tab["pictures"]).to_contain_text(f"Step {steps}")
    assert run.latest_state().step == steps

    tab.press("Runs")
    expect(tab["history"]).to_contain_text(f"Finished at step {steps}")
    expect(tab["history"]).to_contain_text("· best")
    expect(tab.field("total")).to_have_value(str(steps))
    tab.choose("model_step", f"step {steps // 2}")
    tab["send"].click()
    expect(tab["sent"]).to_contain_text(run.save_at(steps // 2).name)
    tab.fill(total=steps + 2)
    tab["extend"].click()
    expect(tab["status"]).to_contain_text(f"Finished at step {steps + 2}")
    expect(tab["status"]).to_be_visible()
    expect(tab["train"]).to_be_enabled()
    return run
