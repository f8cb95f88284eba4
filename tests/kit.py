"""Builders that several test files share."""

import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image
from safetensors.torch import load_file

from tagloom.engine.captions.caption import Caption
from tagloom.engine.captions.recipe import Recipe
from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.dataset.dataset import Dataset, Example
from tagloom.engine.models.family import open_model
from tagloom.engine.runs.events import EventWriter
from tagloom.engine.runs.setup import create_run, plan_job
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.batches import batches
from tagloom.engine.training.hardware import choose_hardware
from tagloom.engine.training.latents import LatentCache
from tagloom.engine.training.loop import train
from tagloom.engine.training.step import Trainer

ROOT = Path(__file__).resolve().parents[1]
TAGLOOM = [sys.executable, str(ROOT / "__main__.py")]
IMAGE = "IMAGE"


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
    return CaptionSet(Dataset(examples), recipe or Recipe.from_settings(settings))


def make_job(data, model, start=None, **settings):
    values = {"data": data, "model": model, "steps": 3, "rank": 4, "learning_rate": 1e-3, "device": "cpu"} | settings
    return plan_job(CaptionSet.from_settings(values), TrainSettings.pick(values), start)


def make_run(folder, data, model, **settings):
    return create_run(folder, make_job(data, model, **settings))


def train_here(run, stop_after=None):
    """The worker's loop in this process, which saves starting torch again."""

    class Stop(SimpleNamespace):
        @property
        def wanted(self):
            self.steps += 1
            return self.steps == stop_after

    train(run, EventWriter(run.events), Stop(steps=0, wait_for_saves=lambda: None))
    return run


def ready(job):
    """A trainer, and all of the job's batches."""
    model, hardware = open_model(job.checkpoint, job.settings), choose_hardware(job.settings)
    cache = LatentCache(job, model)
    list(cache.fill(hardware.device))
    planned = [prepared.batch for prepared in batches(job, cache, 0, hardware.device)]
    return Trainer(model, job.settings, hardware, 0), planned


def trained_weights(run):
    return load_file(run.latest_state().folder / "weights.safetensors")


def same_tensors(first, second):
    return first.keys() == second.keys() and all(
        t.dtype == second[k].dtype and t.equal(second[k]) for k, t in first.items()
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
