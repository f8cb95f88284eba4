"""Builders that several test files share."""

import json
import mmap
import os
import shutil
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from tagloom.engine.captions.caption import Caption
from tagloom.engine.captions.recipe import CaptionRecipe
from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.dataset.dataset import Dataset, Example
from tagloom.engine.families.checkpoint import Checkpoint
from tagloom.engine.families.table import FAMILIES, open_model
from tagloom.engine.jobs.events import EventWriter
from tagloom.engine.model_files.finder import find_checkpoint
from tagloom.engine.runs.setup import create_run, plan_job
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.presets import complete
from tagloom.engine.training.adapters.adapter import make_adapter
from tagloom.engine.training.data.batches import steps
from tagloom.engine.training.loop import train
from tagloom.engine.training.starting import load

ROOT = Path(__file__).resolve().parents[1]
TAGLOOM = [sys.executable, str(ROOT / "__main__.py")]
IMAGE = "IMAGE"
SD_FAMILIES = ("sd15", "sd2", "sdxl")
TEMPLATES = sorted((ROOT / "example_workflows").glob("*.json"))
BROWSER = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
NEEDS_BROWSER = pytest.mark.skipif(not BROWSER, reason="needs Chromium on PATH, or its path in CHROMIUM")


def write(folder, files):
    """`files` maps a name to IMAGE, a (width, height), bytes, text, or {text, encoding}."""
    for number, (name, content) in enumerate(files.items()):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content == IMAGE or isinstance(content, tuple):
            width, height = (64, 64) if content == IMAGE else content
            Image.fromarray(np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)).save(path)
        elif isinstance(content, dict):
            path.write_bytes(content["text"].encode(content["encoding"]))
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def caption(main, *tags, weights=None, **fields):
    return Caption(main, tags, tuple(weights or [1.0] * len(tags)), **{"weighted": bool(weights)} | fields)


def caption_set(captions, recipe=None, multiply=1, **settings):
    examples = tuple(Example(f"{number}.png", "", one, multiply) for number, one in enumerate(captions))
    return CaptionSet(Dataset(examples), recipe or CaptionRecipe.from_settings(settings))


def blank_configs(family, tiny):
    return FAMILIES[family].blank_configs(tiny)


def write_blank_model(folder, family, configs, dtype=None):
    FAMILIES[family].write_blank_model(folder, configs, dtype)


def make_job(data, model, start=None, **settings):
    values = {"data": data, "model": model, "steps": 3, "learning_rate": 1e-3, "device": "cpu"} | settings
    if "full" not in (settings.get("mode"), settings.get("preset")):
        values.setdefault("rank", 4)
    return plan_job(CaptionSet.from_settings(values), TrainSettings.pick(values), start)


def make_run(folder, data, model, **settings):
    return create_run(folder, make_job(data, model, **settings))


def train_here(run, stop_after=None):
    """The worker's loop in this process, which saves starting torch again."""

    class Events(EventWriter):
        def count(self, phase, done=0, total=0, **details):
            stop.wanted |= phase == "Training" and done == stop_after

    stop = SimpleNamespace(wanted=False, wait_for_saves=lambda: None)
    train(run, Events(run.events), stop)
    return run


def ready(job):
    """A trainer, and the first batch of each of the job's steps."""
    stepper, batches = ready_to_step(job)
    return stepper.trainer, batches


def ready_to_step(job):
    trainer, cache, stepper, _ = load(job, None, Mock())
    return stepper, [step.batches[0] for step in steps(job, cache, 0, trainer.predictor, False)]


def stepping(job):
    """A stepper, and the job's steps with their text encoded."""
    trainer, cache, stepper, _ = load(job, None, Mock())
    return stepper, list(steps(job, cache, 0, trainer.predictor, not job.settings.train_text_encoder))


def loss_of(trainer, batch):
    with trainer.predictor.evaluating():
        return trainer.predictor.loss(batch).item()


def loaded(path, dtype=torch.float32, **settings):
    model = open_model(find_checkpoint(str(path)), TrainSettings(**settings))
    model.load_denoiser(torch.device("cpu"), dtype)
    model.load_text_encoders(torch.device("cpu"), dtype)
    return model


def weights_of(model):
    return {part: network.state_dict() for part, network in {"denoiser": model.denoiser, **model.text_encoders}.items()}


def tokens(*captions, **settings):
    drawn = caption_set(captions, **settings)
    return torch.from_numpy(drawn.recipe.limit.tokens(drawn.draft(drawn.picks(0)))).long()


def trained_weights(run):
    return load_file(run.latest_state().folder / "weights.safetensors")


def same_tensors(first, second):
    return first.keys() == second.keys() and all(
        t.dtype == second[k].dtype and t.equal(second[k]) for k, t in first.items()
    )


def children_of(process):
    """Without Python's resource tracker, which a progress bar starts from 3.14 on."""
    children = psutil.Process(process.pid).children()
    return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@contextmanager
def held(path, mapped=True):
    """Open, and mapped as hosts hold a model. Only Windows then refuses changes, so elsewhere that is imitated."""
    if os.name == "nt":
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else file:
            yield
        return

    def refusing(change):
        def refuse(*paths, **options):
            if path in map(Path, paths):
                raise PermissionError(13, "Access is denied", str(path))
            return change(*paths, **options)

        return refuse

    with (
        patch("os.replace", refusing(os.replace)),
        patch("os.unlink", refusing(os.unlink)),
        patch.object(Path, "unlink", refusing(Path.unlink)),
    ):
        yield


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write_thin_checkpoint(path, family):
    """The smallest model that the hosts recognise: they fix all but the UNet's depth and its later widths."""
    configs = blank_configs(family, tiny=False)
    levels = len(configs["unet"]["block_out_channels"])
    configs["unet"] |= {"block_out_channels": [320] * levels, "attention_head_dim": 8 if family == "sd15" else 5}
    configs["scheduler"]["prediction_type"] = "epsilon"
    write_blank_model(folder := path.with_suffix(""), family, configs, torch.float16)
    (file,) = (folder / "vae").glob("*.safetensors")
    vae = {name: tensor.clone() for name, tensor in load_file(file).items()}
    vae["quant_conv.bias"][4:] = -20  # its latents hardly vary, like a real VAE's
    save_file(vae, file)
    open_model(find_checkpoint(str(folder)), TrainSettings()).export(path, {}, {})
    shutil.rmtree(folder)


def template_graph(path, widgets_of):
    """A saved workflow as {id: (type, inputs)}. `widgets_of` gives a node type's widgets in order."""
    saved = json.loads(path.read_bytes())
    sources = {link[0]: [str(link[1]), link[2]] for link in saved["links"]}
    return {
        str(node["id"]): (
            node["type"],
            dict(zip(widgets_of(node["type"]), node.get("widgets_values") or [], strict=False))
            | {slot["name"]: sources[slot["link"]] for slot in node["inputs"] if slot["link"] is not None},
        )
        for node in saved["nodes"]
        if node["type"] != "MarkdownNote"
    }


def widget_names(declared):
    names = []
    for name, (kind, *_) in (declared["required"] | declared.get("optional", {})).items():
        if isinstance(kind, list) or kind in ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"):
            names += [name, "control_after_generate"] if name == "seed" else [name]
    return names


@contextmanager
def browser_page(address, width=1366, height=900):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_context(viewport={"width": width, "height": height}).new_page()
        page.context.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.set_default_timeout(120_000)  # the cores may be busy
        page.goto(address)
        yield page
        browser.close()


def gap(first, second):
    return ((first - second).norm() / second.norm()).item()


LAYERS = [
    (lambda: nn.Linear(24, 40), (2, 7, 24)),
    (lambda: nn.Linear(24, 40, bias=False), (5, 24)),
    (lambda: nn.Conv2d(12, 20, 1), (2, 12, 6, 5)),
    (lambda: nn.Conv2d(12, 20, 3, stride=2, padding=1), (2, 12, 6, 5)),
]


def adapter_on(network, **settings):
    """Of its one layer."""
    model = Mock(
        denoiser=network,
        like=torch.empty(0),
        lora_format="kohya",
        fuse_projections=lambda _: {},
        lora_targets=lambda *_: {"name": (network, "layer")},
    )
    return make_adapter(model, complete(TrainSettings(**settings), 64, None), seed=0)


def shake(folder):
    """Some weights start at 0 or 1, where a mistake in using them would not show."""
    torch.manual_seed(0)
    for path in (*folder.glob("transformer/*.safetensors"), *folder.glob("vae/*.safetensors")):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            is_constant = tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all()
            if is_constant and (path.parent.name != "vae" or name.startswith("bn.")):
                tensor += 0.5 * torch.rand(tensor.shape)
        save_file(tensors, path, {"format": "pt"})


def original_shapes(family, configs):
    """A model without weights, and the meta tensors of the file that it exports."""
    model = open_model(Checkpoint("", "", family, 0, 0, configs), TrainSettings())
    with patch("tagloom.engine.families.flow.model.write_tensors") as saving:
        model.export(None, weights_of(model), {})
    return model, {key: pending.like for key, pending in saving.call_args.args[0].items()}
