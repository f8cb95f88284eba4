"""The nodes in a real ComfyUI, on loopback, with its folders moved to a temporary one."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from kit import ROOT, free_port, listening, same_tensors, trained_weights, wait_for
from PIL import Image

from tagloom.engine.models.family import open_model
from tagloom.engine.models.finder import find_checkpoint
from tagloom.engine.models.sd.blank import blank_configs, write_blank_model
from tagloom.engine.runs.events import EventReader
from tagloom.engine.runs.run import Run
from tagloom.engine.settings import TrainSettings

HOST = os.environ.get("COMFYUI_DIR")
pytestmark = [pytest.mark.comfyui, pytest.mark.skipif(not HOST, reason="set COMFYUI_DIR to a ComfyUI checkout")]


def write_checkpoint(path, family):
    """The smallest model that ComfyUI recognises: it fixes all but the UNet's depth and its later widths."""
    configs = blank_configs(family, tiny=False)
    levels = len(configs["unet"]["block_out_channels"])
    configs["unet"] |= {"block_out_channels": [320] * levels, "attention_head_dim": 8 if family == "sd15" else 5}
    configs["scheduler"]["prediction_type"] = "epsilon"
    write_blank_model(folder := path.with_suffix(""), family, configs, torch.float16)
    model = open_model(find_checkpoint(str(folder)), TrainSettings())
    model.load(torch.device("cpu"), torch.float16, torch.float16)
    model.export(path, False, {})
    shutil.rmtree(folder)


class Comfy:
    def __init__(self, base, port, process):
        self.base, self.address, self.process = base, f"http://127.0.0.1:{port}", process

    def call(self, route, body=None):
        request = urllib.request.Request(self.address + route, body and json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.loads(response.read() or "null")

    def queue(self, graph):
        prompt = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()}
        return self.call("/prompt", {"prompt": prompt})["prompt_id"]

    def wait(self, job):
        return wait_for(lambda: self.call(f"/history/{job}").get(job), 900)

    def run(self, graph):
        result = self.wait(self.queue(graph))
        assert result["status"]["status_str"] == "success", result["status"]
        return result["outputs"]

    def picture(self, checkpoint, lora=None, strengths=(1, 1)):
        model, clip = (["lora", 0], ["lora", 1]) if lora else (["base", 0], ["base", 1])
        sampling = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "normal", "denoise": 1}
        wires = {"model": model, "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
        graph = {
            "base": ("CheckpointLoaderSimple", {"ckpt_name": checkpoint}),
            "text": ("CLIPTextEncode", {"clip": clip, "text": "a circle, red"}),
            "empty": ("EmptyLatentImage", {"width": 64, "height": 64, "batch_size": 1}),
            "sample": ("KSampler", sampling | wires),
            "decode": ("VAEDecode", {"samples": ["sample", 0], "vae": ["base", 2]}),
            "save": ("SaveImage", {"images": ["decode", 0], "filename_prefix": "picture"}),
        }
        if lora:
            amounts = dict(zip(("strength_model", "strength_clip"), strengths, strict=True))
            graph["lora"] = ("LoraLoader", {"model": ["base", 0], "clip": ["base", 1], "lora_name": lora} | amounts)
        name = self.run(graph)["save"]["images"][0]["filename"]
        return np.asarray(Image.open(self.base / "output" / name), float)

    def complaints(self):
        lines = (self.base / "log").read_text(encoding="utf-8", errors="replace").splitlines()
        words = ("not loaded", "error lora", "missing", "unexpected", "left over", "import failed")
        return [line for line in lines if any(w in line.lower() for w in words)]


@pytest.fixture(scope="module")
def comfy(tmp_path_factory, cache):
    base, port = tmp_path_factory.mktemp("comfy"), free_port()
    shutil.copytree(ROOT, base / "custom_nodes" / "tag-loom pack", ignore=shutil.ignore_patterns(".*"))
    (base / "models" / "checkpoints").mkdir(parents=True)
    write_checkpoint(base / "models" / "checkpoints" / "sd15.safetensors", "sd15")
    python = os.environ.get("COMFYUI_PYTHON", sys.executable)
    flags = ["--cpu", "--listen", "127.0.0.1", "--port", str(port), "--base-directory", base, "--disable-api-nodes"]
    with (base / "log").open("wb") as log:
        process = subprocess.Popen([python, Path(HOST, "main.py"), *flags], cwd=HOST, stdout=log, stderr=log)
    try:
        wait_for(lambda: listening(port) or process.poll() is not None, 300)
        yield Comfy(base, port, process)
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(base / "models")


def chain(data, name, mode="lora", steps=4, family="sd15", **settings):
    train = {"checkpoint": f"{family}.safetensors", "mode": mode, "steps": steps, "name": name}
    return {
        "load": ("TagloomLoadCaptions", {"folder": str(data), "shuffle_seed": 0}),
        "shuffle": ("TagloomShuffleTags", {"captions": ["load", 0], "keep_tags": 1}),
        "weigh": ("TagloomWeightedShuffle", {"captions": ["shuffle", 0]}),
        "cut": ("TagloomTokenTruncate", {"captions": ["weigh", 0], "max_tokens": 9, "truncate": "whole_tags"}),
        "settings": ("TagloomTrainSettings", {"resolution": 64, "warmup_steps": 0} | settings),
        "train": ("TagloomTrainStep", train | {"captions": ["cut", 0], "settings": ["settings", 0]}),
    }


@pytest.mark.parametrize("family", ["sd15", "sd2", "sdxl"])
def test_the_hosts_loaders_take_what_the_chain_trains(comfy, data, family):
    base = f"{family}.safetensors"
    if family != "sd15":
        write_checkpoint(comfy.base / "models" / "checkpoints" / base, family)
    options = {"family": family, "train_text_encoder": True}
    comfy.run(chain(data, f"{family}-lora", learning_rate=3e-3, rank=4, alpha=2, **options))
    comfy.run(chain(data, f"{family}-full", "full", 2, family=family, learning_rate=1e-4))
    before = comfy.picture(base)
    assert before.std() > 1
    lora = f"{family}-lora.safetensors"
    assert (comfy.picture(base, lora, (0, 0)) == before).all()
    for changed in (comfy.picture(base, lora, (1, 0)), comfy.picture(base, lora, (0, 1))):
        assert (changed != before).any()
    assert np.abs(comfy.picture(f"{family}-full.safetensors") - before).mean() > 0.1
    assert comfy.complaints() == []
    comfy.call("/free", {"unload_models": True, "free_memory": True})


def test_the_log_check_can_fail(comfy):
    from safetensors.torch import save_file

    (comfy.base / "models" / "loras").mkdir(exist_ok=True)
    save_file({"lora_unet_wrong.lora_up.weight": torch.ones(1, 1)}, comfy.base / "models" / "loras" / "bad.safetensors")
    comfy.picture("sd15.safetensors", "bad.safetensors")
    assert "lora_unet_wrong" in comfy.complaints()[-1]


def test_cancel_saves_and_the_same_graph_goes_on(comfy, data):
    graph, run = chain(data, "cancelled", steps=30), Run(comfy.base / "output" / "tagloom" / "cancelled")
    job = comfy.queue(graph)
    wait_for(lambda: EventReader(run.events).read().losses, 300)
    comfy.call("/interrupt", {"prompt_id": job})
    assert comfy.wait(job)["status"]["messages"][-1][0] == "execution_interrupted"
    assert not psutil.Process(comfy.process.pid).children()
    assert 0 < run.latest_state().step < 30
    comfy.run(graph)
    steps = [json.loads(line).get("first_step") for line in run.events.read_text().splitlines()]
    assert list(filter(None, steps)) == list(range(1, 31))


def test_a_dead_worker_fails_the_node(comfy, data):
    job = comfy.queue(chain(data, "killed", steps=1000))
    wait_for(psutil.Process(comfy.process.pid).children)[0].kill()
    kind, details = comfy.wait(job)["status"]["messages"][-1]
    assert kind == "execution_error"
    assert "The worker died" in details["exception_message"]


def test_two_links_equal_one_and_an_unchanged_graph_does_not_train_again(comfy, data):
    graph, runs = chain(data, "first", steps=2), comfy.base / "output" / "tagloom"
    first = graph["train"][1]
    graph["whole"] = ("TagloomTrainStep", first | {"name": "whole", "steps": 4})
    graph["second"] = ("TagloomTrainStep", first | {"name": "second", "state": ["train", 0]})
    del graph["second"][1]["settings"]
    comfy.run(graph)
    assert same_tensors(trained_weights(Run(runs / "second")), trained_weights(Run(runs / "whole")))
    before = {path: path.stat().st_mtime_ns for path in comfy.base.glob("[om]*/**/*.safetensors")}
    comfy.call("/free", {"free_memory": True})  # forgets the host's cached outputs, as a restart does
    comfy.run(chain(data, "between", steps=1) | {"train": ("PreviewAny", {"source": ["cut", 1]})})
    comfy.run(graph)
    assert before == {path: path.stat().st_mtime_ns for path in comfy.base.glob("[om]*/**/*.safetensors")}
