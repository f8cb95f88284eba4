"""The standalone tab, in a real browser."""

import os
import re
import shutil
import subprocess

import pytest
from kit import IMAGE, TAGLOOM, free_port, listening, wait_for, write
from playwright.sync_api import expect, sync_playwright

from tagloom.engine.runs.run import Run

BROWSER = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on PATH, or its path in CHROMIUM")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def address(runs, cache):
    port = free_port()
    with subprocess.Popen([*TAGLOOM, "ui", "--port", str(port), "--runs", runs], cwd=runs) as server:
        try:
            wait_for(lambda: listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def page(address):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 1366, "height": 900})
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        yield page
        browser.close()


def fill(page, **values):
    for name, value in values.items():
        page.locator(f"#tagloom-{name} :is(input, textarea)").first.fill(str(value))


def test_the_preview_equals_the_command_lines(page, tagloom, data):
    def assert_shows(*flags):
        for row, record in enumerate(tagloom("captions", data, "--json", *flags).records[:6]):
            expect(page.locator(".tagloom-row [title]").nth(row)).to_have_attribute("title", record["caption"])

    fill(page, data=data)
    page.click("#tagloom-load")
    assert_shows()
    page.check("#tagloom-shuffle_tags input")
    assert_shows("--shuffle_tags")
    fill(page, epoch=3, max_tokens=8)
    assert_shows("--shuffle_tags", "--epoch", 3, "--max_tokens", 8)
    expect(page.locator(".tagloom-row .tagloom-cut").first).to_be_visible()
    page.get_by_text("Trigger and tag rules").click()
    fill(page, trigger="ohwx")
    assert_shows("--shuffle_tags", "--epoch", 3, "--max_tokens", 8, "--trigger", "ohwx")


def test_captions_stay_text_and_errors_are_plain_words(page, tmp_path):
    fill(page, data=write(tmp_path, {"a.png": IMAGE, "a.txt": '<b id="bold">x</b>, "><i id="bold">'}))
    page.click("#tagloom-load")
    expect(page.locator("#tagloom-preview").last).to_contain_text('<b id="bold">x</b>')
    assert page.locator("#bold").count() == 0
    fill(page, data=tmp_path / "nowhere", name="../escape")
    page.click("#tagloom-load")
    expect(page.locator("#tagloom-preview").last).to_contain_text("no such folder")
    page.click("#tagloom-train")
    expect(page.locator("#tagloom-status").last).to_contain_text("cannot name a file")


def test_train_reload_stop_and_resume(page, runs, data, models):
    status, run = page.locator("#tagloom-status").last, Run(runs / "shapes")
    fill(page, data=data, model=models["sd15"], name="shapes", steps=400)
    page.click("#tagloom-train")
    expect(status).to_contain_text(re.compile(r"Training \d+ / 400.*loss"))
    page.click("#tagloom-stop")
    expect(status).to_contain_text("Press Resume")
    assert 0 < run.latest_state().step < 400
    page.click("#tagloom-resume")
    expect(status).not_to_contain_text("Press Resume")
    page.reload()
    expect(status).to_contain_text(f"Saved as {run.result}")
    assert run.latest_state().step == 400


def test_an_image_that_is_listed_twice_shows_both_of_its_draws(page, tagloom, tmp_path):
    row = '{"file_name": "a.png", "text": "m, a, b, c, d, e, f"}\n'
    fill(page, data=write(tmp_path, {"a.png": IMAGE, "metadata.jsonl": row * 2}))
    page.check("#tagloom-shuffle_tags input")
    page.click("#tagloom-load")
    first, second = tagloom("captions", tmp_path, "--shuffle_tags", "--json").records
    assert first["caption"] != second["caption"]
    for number, record in enumerate((first, second)):
        expect(page.locator(".tagloom-row [title]").nth(number)).to_have_attribute("title", record["caption"])
