import re
import runpy
import shlex
import shutil

import pytest
from kit import ROOT, blank_configs, loaded, write, write_blank_model

from tagloom.engine.dataset.views import typed_caption
from tagloom.engine.importers.reading import read_recipe
from tagloom.engine.settings import SETTINGS

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("web/docs/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    words = [shlex.split(line, comments=True) for line in lines]
    return [command[1:] for command in words if command[:1] == ["tagloom"] and command[1] != "ui"]


@pytest.fixture
def folder(tmp_path, monkeypatch, data, models):
    """With the files that the manual's examples name."""
    for name in ("pictures", "DATA"):
        shutil.copytree(data, tmp_path / name)
    loaded(models["sd15"]).export(tmp_path / "base.safetensors", {}, {})
    write(tmp_path, {"shared.toml": "network_dim = 4\nenable_bucket = true"})
    monkeypatch.chdir(write(tmp_path, {"tram.yaml": "data: pictures\nmodel: base.safetensors"}))
    return tmp_path


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run: python docs/make_settings.py"


def test_links_between_pages_lead_somewhere():
    links = [
        (page, *link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8"))
    ]
    assert links
    for page, path, heading in links:
        target = page.parent / path if path else page
        assert target.exists(), (page, path)
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                page,
                heading,
            )


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(tagloom, folder, page):
    if page.name == "flux-and-anima.md":
        from flow_files import separate_files

        write_blank_model(folder / "flux", "flux", blank_configs("flux", tiny=True))
        names = ("flux1-dev", "ae", "t5xxl_fp16", "clip_l")
        for path, name in zip(separate_files("flux", folder / "flux", folder).values(), names, strict=True):
            path.rename(f"{name}.safetensors")
    for command in commands(page):
        small = ["--steps", 2, "--resolution", 128] if command[0] == "train" else []
        small += ["--passes", 100] if command[0] == "report" else []
        assert (result := tagloom(*command, *small)).code == 0, (command, result.err)


def test_the_yaml_examples_are_read_whole(tmp_path):
    examples = [block for page in PAGES for block in blocks(page, "yaml")]
    assert len(examples) >= 3
    for text in examples:
        if "main_prompt" in text:
            dataset = typed_caption(text, None)
            assert (len(dataset.examples[0].caption.tags), dataset.warnings) == (text.count("  - "), ())
        else:
            assert len(
                read_recipe(write(tmp_path, {"c.yaml": text}) / "c.yaml").settings.keys() & SETTINGS
            ) == text.count("\n")


@pytest.mark.slow
def test_the_python_examples_run_and_agree_with_the_command_line(tagloom, folder):
    names = {}
    for block in blocks(ROOT / "docs" / "python.md", "python"):
        exec(block, names)
    api, flags = names["tagloom"], ["pictures", "--json", "--shuffle_tags", "--epochs", 2]
    assert (names["lora"].name, names["longer"].with_name("saves").exists()) == ("tram.safetensors", True)
    draws = api.captions("pictures", shuffle_tags=True, epochs=2)
    assert [draw.to_json() for draw in draws] == tagloom("captions", *flags).out.splitlines()
    tags = api.exposure("pictures", shuffle_tags=True, epochs=2)
    assert [tag._asdict() for tag in tags] == tagloom("exposure", *flags).records
    assert [api.check("pictures")] == tagloom("check", "pictures", "--json").records
    with pytest.raises(api.TagloomError, match="Did you mean 'shuffle_tags'"):
        api.captions("pictures", shufle_tags=True)
