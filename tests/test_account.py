"""The account of a run holds whatever happens to its folder."""

import shutil

import pytest
from kit import make_run, same_tensors, train_here
from safetensors.torch import load_file

from tagloom.engine.jobs.events import EventWriter
from tagloom.engine.runs.account import Account
from tagloom.engine.runs.resuming import extend_run
from tagloom.engine.runs.run import Run

pytestmark = pytest.mark.windows


@pytest.fixture
def finished(tmp_path, data, models):
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], steps=4, save_every=2, validation_images=1))
    events = EventWriter(run.events)
    events.write("validation", step=4, loss=0.0)
    events.write("finished", step=4)
    return run


def test_a_renamed_run_is_still_finished_and_can_be_extended(tmp_path, finished):
    run = Run(finished.folder.rename(tmp_path / "tram"))
    shutil.copy(run.saves()[2], run.folder / "a favourite.safetensors")
    account = Account.read(run)
    assert (account.status, account.best_step, list(account.saves)) == ("finished", 4, [2, 4])
    assert account.result == run.folder / "run.safetensors"
    result = account.result.read_bytes()
    extend_run(run, 6)
    assert Account.read(run).describe() == "Stopped at step 4 of 6."
    saves = Account.read(train_here(run)).saves
    assert list(saves) == [2, 4, 6]
    assert saves[4].read_bytes() == result
    assert len(list(run.folder.glob("saves/*"))) == 2


def test_a_run_whose_result_was_moved_out_is_still_finished(tmp_path, finished):
    moved = finished.result.rename(tmp_path / "moved.safetensors")
    account = Account.read(finished)
    assert (account.status, account.best_step, account.result) == ("finished", 4, None)
    assert account.describe() == "Finished at step 4. Its result was moved out of the run folder."
    assert same_tensors(load_file(train_here(finished).result), load_file(moved))


def test_a_killed_run_says_so(tmp_path, data, models):
    run = make_run(tmp_path / "run", data, models["sd15"])
    assert Account.read(run).status == "stopped"
    EventWriter(run.events).write("started")
    with run.lock(0):
        assert Account.read(run).status == "training"
    assert Account.read(run).status == "failed"
    assert "killed" in Account.read(run).describe()
