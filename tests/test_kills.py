"""Killing the worker at random moments. TAGLOOM_KILLS sets how often."""

import multiprocessing
import os
import random
import time

import pytest
from kit import make_run, same_tensors, trained_weights
from safetensors.torch import load_file

from tagloom.engine.runs.account import Account
from tagloom.engine.training.process import work

# Saves come often, so that many kills fall within one.
SETTINGS = {"steps": 14, "batch_size": 2, "accumulation": 2, "save_every": 2, "ema_decay": 0.9, "validation_images": 1}
SETTINGS |= {"shuffle_tags": True, "log_captions": True, "samples": True, "sample_steps": 1, "flip_p": 0.5}


def worker(folder, cache, starter):
    os.environ["TAGLOOM_CACHE"] = cache
    work(folder, starter)


@pytest.mark.slow
def test_every_killed_run_ends_as_an_unbroken_one(tmp_path, data, models):
    # A server that has imported torch already makes a hundred starts affordable.
    processes = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    processes.set_forkserver_preload(["tagloom.engine.training.loop", "tagloom.engine.families.sd.model", "pytest"])

    def train(run, seconds=None):
        """Returns whether it was killed. Each run starts with a cold cache."""
        arguments = (str(run.folder), str(run.folder) + "-cache", str(os.getpid()))
        (process := processes.Process(target=worker, args=arguments)).start()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode <= 0  # finished, or killed
        return process.exitcode != 0

    def outcome(run):
        progress, files = Account.read(run).progress, run.folder.glob("sa*/*")
        pictures = {path.name: path.read_bytes() if path.suffix == ".png" else None for path in files}
        return progress.status, progress.losses, progress.validation, run.caption_log.read_bytes(), pictures

    whole = make_run(tmp_path / "whole" / "run", data, models["sd15"], **SETTINGS)
    train(make_run(tmp_path / "warm-up", data, models["sd15"], steps=1))
    start = time.monotonic()
    assert not train(whole)
    seconds, chance, kills = time.monotonic() - start, random.Random(0), 0
    while kills < int(os.environ.get("TAGLOOM_KILLS", 15)):
        run = make_run(tmp_path / f"after-{kills}-{chance.random()}" / "run", data, models["sd15"], **SETTINGS)
        while train(run, seconds * chance.random() ** 1.5):
            kills += 1
        assert same_tensors(trained_weights(run), trained_weights(whole))
        assert same_tensors(load_file(run.result), load_file(whole.result))
        assert outcome(run) == outcome(whole)
        assert len(run.states()) <= 3
        assert not list(run.folder.rglob(".unfinished*"))
