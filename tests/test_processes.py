"""Several processes on loopback, under the real torchrun, against one."""

import json
import os
import sys

import psutil
import pytest
import torch
from kit import make_run, train_here, trained_weights, wait_for
from safetensors.torch import load_file

from tagloom.engine.errors import TagloomError
from tagloom.engine.runs.history import History
from tagloom.engine.runs.worker import Worker
from tagloom.engine.training.team import Team

# Nine images in three buckets leave short batches, in some of which a process has no image.
COMMON = {"shuffle_tags": True, "log_captions": True, "validation_images": 3, "save_every": 3, "warmup_steps": 0}
COMMON |= {"samples": True, "sample_steps": 1, "learning_rate": 1e-4, "accumulation": 2, "steps": 6}
FSDP = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")


def finish(run, processes=None):
    with Worker(run, processes) as worker:
        return list(worker.follow())[-1]


def assert_alike(first, second):
    (ours, theirs), start = (History.read(run).progress for run in (first, second)), first.states()[0]
    assert dict(ours.losses) == pytest.approx(dict(theirs.losses), rel=1e-4)
    assert ours.validation == pytest.approx(theirs.validation, rel=1e-4)
    assert ours.samples == theirs.samples
    assert first.caption_log.read_bytes() == second.caption_log.read_bytes()
    weights = (trained_weights(first), trained_weights(second), load_file(start.folder / "weights.safetensors"))
    one, other, earlier = (torch.cat([tensor.flatten() for _, tensor in sorted(named.items())]) for named in weights)
    assert (one - other).abs().mean() < 0.01 * (one - earlier).abs().mean()
    torch.testing.assert_close(load_file(first.result), load_file(second.result), atol=2e-3, rtol=0)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_shares_cover_a_batch_once_in_equally_many_passes(size):
    for images in range(1, 14):
        shares = [Team(rank, size).shares(images, 2) for rank in range(size)]
        assert sorted(place for own in shares for places in own for place in places) == list(range(images))
        assert len(set(map(len, shares))) == 1
        assert max(len(places) for own in shares for places in own) <= 2


@pytest.mark.parametrize(
    "options",
    [{"train_text_encoder": True}, {"mode": "full", "shard": False}, pytest.param({"mode": "full"}, marks=FSDP)],
    ids=str,
)
def test_two_processes_equal_one_at_twice_the_batch(tmp_path, data, models, monkeypatch, options):
    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path / "cache"))
    two = make_run(tmp_path / "two", data, models["sdxl"], batch_size=1, processes=2, **COMMON | options)
    progress = finish(two)
    assert ("The weights are sharded." in progress.notes) == (options == {"mode": "full"})
    events = [json.loads(line) for line in two.events.open()]
    assert {event["total"] for event in events if event.get("phase") == "Encoding images"} == {6}  # half of them
    assert [event["event"] for event in events].count("finished") == 1
    assert_alike(two, train_here(make_run(tmp_path / "one", data, models["sdxl"], batch_size=2, **COMMON | options)))


@pytest.mark.parametrize(("options", "rank"), [({}, "0"), pytest.param({"mode": "full"}, "1", marks=FSDP)], ids=str)
def test_a_stop_or_a_killed_process_leaves_a_run_that_resumes_on_another_number(tmp_path, data, models, options, rank):
    options = COMMON | options | {"steps": 30, "samples": False}
    run = make_run(tmp_path / "two", data, models["sd15"], batch_size=2, processes=2, **options)
    with Worker(run) as worker:
        wait_for(run.states)
        ranks = [process for process in psutil.Process().children(recursive=True) if "RANK" in process.environ()]
        next(process for process in ranks if process.environ()["RANK"] == rank).kill()
        with pytest.raises(TagloomError, match="died"):
            list(worker.follow())
    assert not any(process.is_running() for process in ranks)
    with Worker(run, 3) as worker:
        reached = run.latest_state().step
        wait_for(lambda: worker.poll().done > reached and worker.poll().phase == "Training")
        worker.stop()
        assert list(worker.follow())[-1].status == "stopped"
    assert reached < run.latest_state().step < 30
    assert_alike(train_here(run), train_here(make_run(tmp_path / "one", data, models["sd15"], batch_size=4, **options)))


@pytest.mark.skipif(os.name == "nt", reason="writes a shell script")
def test_the_owner_can_name_another_python(tmp_path, data, models, monkeypatch):
    (python := tmp_path / "other python").write_text(
        f'#!/bin/sh\ntouch "{tmp_path}/used"\nexec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    monkeypatch.setenv("TAGLOOM_PYTHON", str(python))
    assert finish(make_run(tmp_path / "run", data, models["sd15"])).status == "finished"
    assert (tmp_path / "used").exists()
