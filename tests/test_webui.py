"""The tab in a real A1111 or Forge, on loopback, with its data folder moved to a temporary one."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tab_driver
from flow_files import separate_files
from kit import (
    BROWSER,
    IMAGE,
    ROOT,
    blank_configs,
    browser_page,
    free_port,
    listening,
    wait_for,
    write,
    write_blank_model,
    write_thin_checkpoint,
)
from PIL import Image
from playwright.sync_api import expect
from safetensors import safe_open

HOST, PYTHON = os.environ.get("WEBUI_DIR"), os.environ.get("WEBUI_PYTHON", sys.executable)
pytestmark = [pytest.mark.webui, pytest.mark.skipif(not HOST, reason="set WEBUI_DIR to an A1111 or Forge checkout")]

FLUX_FILES = {
    "model": "Stable-diffusion/tiny_flux.safetensors",
    "text_encoder_file": "text_encoder/t5.safetensors",
    "clip_file": "text_encoder/clip.safetensors",
    "vae_file": "VAE/ae.safetensors",
}


def packages():
    return set(subprocess.check_output([PYTHON, "-m", "pip", "freeze"], text=True).splitlines())


@pytest.fixture(scope="module")
def base(tmp_path_factory, cache):
    assert BROWSER, "these tests need Chromium on PATH, or its path in CHROMIUM"
    base = tmp_path_factory.mktemp("webui")
    shutil.copytree(ROOT, extension := base / "extensions" / "tag-loom ext", ignore=shutil.ignore_patterns(".*"))
    (base / "models" / "Stable-diffusion").mkdir(parents=True)
    write_thin_checkpoint(base / "models" / "Stable-diffusion" / "thin.safetensors", "sd15")
    if (config := Path(HOST, "configs", "v1-inference.yaml")).exists():  # A1111 does not read sizes from the tensors
        thin = re.sub(r"channel_mult: .*", "channel_mult: [1, 1, 1, 1]", config.read_text())
        write(base, {"models/Stable-diffusion/thin.yaml": thin})
    write_blank_model(base / "flux", "flux", blank_configs("flux", tiny=True))
    for name, path in separate_files("flux", base / "flux", base).items():
        (target := base / "models" / FLUX_FILES[name]).parent.mkdir(exist_ok=True)
        path.rename(target)
    before = packages()
    subprocess.run([PYTHON, extension / "install.py"], cwd=HOST, env=os.environ | {"PYTHONPATH": HOST}, check=True)
    assert before <= packages()
    yield base
    shutil.rmtree(base)


@contextmanager
def running(base, *flags, **variables):
    port, is_forge = free_port(), Path(HOST, "modules_forge").is_dir()
    flags += ("--always-cpu",) if is_forge else ("--use-cpu", "all", "--no-half")
    flags += tuple(f"--skip-{check}" for check in ("prepare-environment", "version-check", "torch-cuda-test"))
    command = [PYTHON, "-u", "launch.py", "--api", "--port", str(port), "--data-dir", base]
    flags += tuple(
        re.findall("--no-download-sd-model", Path(HOST, "modules", "cmd_args.py").read_text("utf-8"))
    )  # not Neo
    write(base, {"config.json": json.dumps({"auto_launch_browser": "Disable"})})
    variables |= {"TAGLOOM_RUNS": str(base.with_name("webui-runs")), "GRADIO_ANALYTICS_ENABLED": "False"}
    with (base / "log").open("wb") as log:
        process = subprocess.Popen([*command, *flags], cwd=HOST, stdout=log, stderr=log, env=os.environ | variables)
    try:
        wait_for(lambda: (listening(port) and "Startup time" in log_of(base)) or process.poll() is not None, 600)
        assert process.poll() is None, log_of(base)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def log_of(base):
    return (base / "log").read_text(encoding="utf-8", errors="replace")


def ask(request):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def post(address, route, **body):
    return ask(urllib.request.Request(address + route, json.dumps(body).encode(), {"Content-Type": "application/json"}))


def ram_used(address):
    return ask(address + "/sdapi/v1/memory")["ram"]["used"]


def generate(address, prompt):
    options = {"steps": 2, "width": 64, "height": 64, "seed": 1, "sampler_name": "Euler", "cfg_scale": 1}
    answer = post(address, "/sdapi/v1/txt2img", prompt=prompt, **options)
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["images"][0]))), float), answer["info"]


@pytest.fixture(scope="class")
def address(base):
    with running(base) as address:
        yield address


@pytest.fixture
def tab(address):
    with browser_page(address) as page:
        yield tab_driver.Tab(page, in_webui=True)


class TestOnLoopback:
    def test_the_preview_equals_the_command_lines(self, tab, tagloom, data):
        tab_driver.preview(tab, tagloom, data)

    def test_editing_and_saving(self, tab, tagloom, tmp_path):
        tab_driver.edit(tab, tagloom, tmp_path)

    def test_the_host_uses_what_the_tab_trains_and_is_otherwise_as_before(self, tab, address, base, data):
        before, _ = generate(address, "a cat")
        assert before.std() > 1
        run = tab_driver.train(tab, base.with_name("webui-runs"), data, 24)
        assert {path.stem for path in (base / "models" / "Lora").iterdir()} == {"shapes", "shapes-2", "shapes-000012"}
        assert (generate(address, "a cat")[0] == before).all()
        post(address, "/sdapi/v1/refresh-loras")
        after, info = generate(address, "a cat<lora:shapes:1>")
        assert np.abs(after - before).mean() > 0.1
        assert not re.search("unmatched|failed to match|error", info + log_of(base).rpartition("Startup time")[2], re.I)
        if loaded := re.findall(r"with (\d+) keys at weight 1.0 \(skipped (\d+) keys\)", log_of(base)):  # Forge counts
            with safe_open(str(run.result), "np") as file:
                assert np.array(loaded, int).sum(0).tolist() == [len(file.keys()) // 3, 0]

    def test_a_forge_frees_its_models_ram_and_generates_the_same_afterwards(self, tab, address, base, data):
        if "FakeInitialModel" not in Path(HOST, "modules", "sd_models.py").read_text("utf-8"):
            pytest.skip("this webui keeps a model at all times")
        checkpoint = base / "models" / "Stable-diffusion" / "thin.safetensors"
        tab.load(data, "12 images at")
        tab.press("Train")
        for group in ("Training", "Samples and validation"):
            tab.press(group)
        tab.choose("model", checkpoint.name)
        for name, prompt in {"first": "a cat", "second": "a cat<lora:first:1>"}.items():
            post(address, "/sdapi/v1/refresh-loras")
            before, _ = generate(address, prompt)
            ram_before = ram_used(address)
            tab.fill(name=name, resolution=64, steps=2, sample_steps=1)
            tab["train"].click()
            expect(tab["status"]).to_contain_text(re.compile("Loading the model|Drawing|Training"))
            assert ram_before - ram_used(address) > 1.5 * checkpoint.stat().st_size  # a CPU holds it in fp32
            expect(tab["status"]).to_contain_text(f"{name}.safetensors")
            assert (generate(address, prompt)[0] == before).all()

    def test_flux_trains_from_the_hosts_separate_files(self, tab, base, data):
        tab.load(data, "12 images at")
        tab.press("Train")
        for group in ("Training", "Samples and validation", "Model parts and timesteps"):
            tab.press(group)
        for name, file in FLUX_FILES.items():
            tab.choose(name, Path(file).name)
        tab.fill(name="flow", resolution=128, steps=2, sample_steps=1)
        tab["train"].click()
        expect(tab["status"]).to_contain_text(re.compile(r"Saved as .*flow\.safetensors"))
        with safe_open(str(base / "models" / "Lora" / "flow.safetensors"), "np") as file:
            assert all(key.startswith("transformer.") for key in file.keys())  # noqa: SIM118
        tab.press("Captions")
        expect(tab["preview"]).to_contain_text("of 511 tokens")


def test_when_others_can_reach_it_only_the_owners_folders_are_read(base, tmp_path):
    write(tmp_path, {"open/a.png": IMAGE, "private/b.png": IMAGE})
    # Naming a server, even loopback, is one of the ways in which a webui counts as reachable.
    with (
        running(base, "--server-name", "127.0.0.1", TAGLOOM_DATASETS=str(tmp_path / "open")) as address,
        browser_page(address) as page,
    ):
        tab = tab_driver.Tab(page, in_webui=True)
        tab.load(tmp_path / "open" / ".." / "private", "TAGLOOM_DATASETS")
        expect(tab["gallery"].locator("img")).to_have_count(0)
        tab.load(tmp_path / "open", "1 image at")
        tab.press("Train")
        tab.press("LoRA")
        tab.fill(initial_lora=tmp_path / "private" / "lora.safetensors")
        tab["train"].click()
        expect(tab["status"]).to_contain_text("from its LoRA folder")
