"""Run folders as earlier releases wrote them: stopped at step 2 of 4, on the demo model. They must open for ever.

`finished.safetensors` is the result that the same release reached from there. ROOT stands for the folder's own path.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from kit import train_here
from safetensors.torch import load_file

from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.demo.model import write_model
from tagloom.engine.importers.reading import read_recipe
from tagloom.engine.jobs.events import EventWriter
from tagloom.engine.model_files.finder import find_checkpoint
from tagloom.engine.runs.account import Account
from tagloom.engine.runs.changes import describe_changes
from tagloom.engine.runs.reusing import run_for
from tagloom.engine.runs.run import FORMAT, Run
from tagloom.engine.runs.setup import plan_job
from tagloom.engine.settings import TrainSettings
from tagloom.engine.settings.presets import with_samples
from tagloom.engine.training.arithmetic import kept_arithmetic

pytestmark = pytest.mark.windows


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, tmp_path):
    root = shutil.copytree(Path(__file__).with_name("stored") / f"format-{request.param}", tmp_path / "stored")
    write_model(root / "model", "sd15")
    digest = find_checkpoint(str(root / "model")).digest()  # the libraries differ in how they lay out the files
    for path in (root / "run").glob("*.json*"):
        text = path.read_text("utf-8").replace("DIGEST", digest)
        path.write_bytes(
            text.replace("ROOT/", json.dumps(str(root / "x"))[1:-2])
            .replace("data/", json.dumps(str(Path("data", "x")))[1:-2])
            .encode()
        )
    assert Run(root / "run").header()["format"] == request.param
    return Run(root / "run")


def test_it_resumes_to_the_same_result(run):
    assert list(describe_changes(run)) == []
    assert Account.read(run).describe() == "Stopped at step 2 of 4."
    results = (train_here(run).result, run.folder.with_name("finished.safetensors"), run.save_at(2))
    ours, theirs, halfway = (torch.cat([t.flatten().float() for _, t in sorted(load_file(p).items())]) for p in results)
    assert (ours - theirs).norm() < 0.05 * (halfway - theirs).norm()
    assert [step for step, _ in Account.read(run).progress.losses] == [1, 2, 3, 4]
    assert run.caption_log.read_bytes() == run.folder.with_name("finished.jsonl").read_bytes()


def test_the_same_workflow_finds_it_again(run, monkeypatch):
    monkeypatch.chdir(run.folder.parent)
    values = read_recipe(Path("settings.yaml")).settings
    job = plan_job(CaptionSet.from_settings(values), with_samples(TrainSettings.pick(values)))
    assert run_for(run.folder.parent, "run", job) == run


@pytest.mark.parametrize("storage", [None, "eight_bit"])
def test_a_state_that_does_not_name_its_storage_takes_it_from_the_log(run, storage):
    path = run.latest_state().folder / "state.json"
    details = json.loads(path.read_bytes())
    details.pop("eight_bit", None)
    path.write_text(json.dumps(details), encoding="utf-8")
    if storage:
        EventWriter(run.events).note("The frozen weights are held in 8 bits.")
    assert kept_arithmetic(replace(run.settings(), base_8bit=None), run.latest_state()).storages == [storage]
