"""Files that another program has open or mapped. Windows lets no one replace, rename or remove those."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from kit import IMAGE, held, make_job, make_run, same_tensors, train_here, write
from safetensors.torch import load_file
from test_nodes import nodes  # noqa: F401

from tagloom.engine.cache import trim_cache
from tagloom.engine.dataset.editing.undo import last_step
from tagloom.engine.errors import TagloomError
from tagloom.engine.files import publishing
from tagloom.engine.runs.account import Account
from tagloom.engine.runs.delivery import deliver
from tagloom.engine.runs.resuming import extend_run
from tagloom.engine.runs.reusing import run_for
from tagloom.engine.runs.run import Run
from tagloom.engine.runs.worker import Worker
from tagloom.engine.weights.header import read_header

pytestmark = pytest.mark.windows
WINDOWS = pytest.mark.skipif(os.name != "nt", reason="only Windows refuses")


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("tagloom.engine.files._PATIENCE", 1, raising=False)


def steps_of(model):
    return int(read_header(model).metadata["ss_steps"])


def steps_of_saves(run):
    return {step: steps_of(path) for step, path in run.saves().items()}


def extended(run, steps):
    extend_run(run, steps)
    return train_here(run)


@pytest.fixture
def beside(tmp_path, data, models):
    """A run that went from 2 steps to 3 while its result was held."""
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], steps=2))
    with held(run.result):
        return extended(run, 3)


def test_a_result_that_cannot_be_replaced_is_saved_beside_it(beside, tmp_path, data, models):
    account = Account.read(beside)
    assert (account.status, account.result) == ("finished", beside.folder / "run-000003.safetensors")
    assert account.progress.notes[-1].endswith("The new one is beside it: run-000003.safetensors")
    assert steps_of_saves(beside) == {2: 2, 3: 3}
    assert (beside.folder / "run.safetensors").read_bytes() == beside.save_at(2).read_bytes()
    assert not list(beside.folder.rglob(".unfinished*"))
    assert run_for(tmp_path, "other", make_job(data, models["sd15"], steps=3)) == beside
    unbroken = train_here(make_run(tmp_path / "unbroken", data, models["sd15"], steps=3))
    assert same_tensors(load_file(account.result), load_file(unbroken.result))


def test_the_newest_result_is_found_after_more_extensions_and_a_renaming(beside, tmp_path):
    with held(beside.folder / "run.safetensors"), held(beside.result):
        extended(beside, 4)
    assert beside.result.name == "run-000004.safetensors"
    assert extended(beside, 5).result.name == "run.safetensors"
    with held(beside.result):
        extended(beside, 6)
    run = Run(beside.folder.rename(tmp_path / "tram"))
    assert steps_of(Account.read(run).result) == 6
    assert steps_of_saves(extended(run, 7)) == {step: step for step in range(2, 8)}


def test_the_earlier_result_does_not_stand_in_for_one_that_was_moved_out(beside, tmp_path):
    moved = beside.result.rename(tmp_path / "moved.safetensors")
    assert Account.read(beside).result is None
    assert steps_of_saves(beside) == {2: 2}
    assert same_tensors(load_file(train_here(beside).result), load_file(moved))


def test_saving_beside_the_result_overwrites_nothing(tmp_path, data, models):
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], steps=2))
    mine = run.folder / "run-000003.safetensors"
    mine.write_text("mine")
    with held(run.result):
        extended(run, 3)
    assert (mine.read_text(), steps_of(run.result)) == ("mine", 3)


def test_a_sample_that_cannot_be_replaced_does_not_end_the_run(tmp_path, data, models):
    def run_with(prompt, steps):
        samples = {"samples": True, "sample_every": 1, "sample_steps": 1, "sample_prompts": prompt}
        job = make_job(data, models["sd15"], steps=steps, **samples)
        return train_here(run_for(tmp_path, "run", job))

    run = run_with("a cat", 1)
    with held(run.sample_at(1, 0)):
        assert run_with("a dog", 2) == run
    account = Account.read(run)
    assert (account.status, list(account.samples())) == ("finished", [0, 2])
    assert "step-000001-01.png is in use" in " ".join(account.progress.notes)


@pytest.fixture
def host(nodes, tmp_path, monkeypatch):  # noqa: F811
    """Like ComfyUI, it keeps what it is handed, and maps the files that it loads."""
    host = MagicMock(paths=[], kept=[])

    def load(path, **_):
        host.paths.append(Path(path))
        host.kept.append(load_file(path))
        return host.kept[-1]

    host.load_torch_file = load
    host.load_checkpoint_guess_config = lambda path, **_: load(path) and (MagicMock(), MagicMock(), MagicMock())
    host.get_folder_paths.return_value = [tmp_path / "listed"]
    for name in ("host_loading.sd", "host_loading.utils", "wiring.folder_paths"):
        monkeypatch.setattr(f"tagloom.nodes.{name}", host)
    return host


@pytest.mark.parametrize(("node", "mode"), [("Apply State", "lora"), ("Apply State", "full"), ("Load State", "full")])
def test_the_host_is_given_no_file_of_a_run(nodes, host, tmp_path, data, models, node, mode):  # noqa: F811
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], steps=1, mode=mode))
    listed = deliver(run.result, tmp_path / "listed", "as the user named it")
    base = {"model": MagicMock(), "clip": MagicMock()} if node == "Apply State" else {}
    nodes[node]().run(state=run.state_at(1), strength=1, **base)
    assert extended(run, 2).result.name == "run.safetensors"
    assert list(listed.parent.iterdir()) == [listed]
    if mode == "full":
        assert host.paths == [listed]
    else:
        assert host.paths == []
        assert same_tensors(host.load_lora_for_models.call_args.args[2], load_file(listed))


def test_a_file_that_cannot_be_replaced_is_named_and_stays_whole(tmp_path):
    path = write(tmp_path, {"report.json": "earlier"}) / "report.json"
    with held(path), pytest.raises(TagloomError, match=r"report\.json: in use"), publishing(path) as scratch:
        scratch.write_text("later")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {path: "earlier"}


def test_a_held_state_is_pruned_later_and_never_seen_in_part(tmp_path, data, models):
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], steps=1, keep_states=1))
    with held(run.state_at(1).folder / "weights.safetensors"):
        extended(run, 2)
    assert all(len(list(state.folder.iterdir())) == 3 for state in run.states())
    assert [state.step for state in extended(run, 3).states()] == [3]


def test_held_files_in_the_cache_do_not_end_a_run(tmp_path, monkeypatch):
    names = ["users/tagloom-1-0123abcd.lock", f"latents/v1-{'0' * 16}/{'0' * 32}-64x64.safetensors"]
    write(tmp_path, dict.fromkeys(names, "old"))
    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path))
    monkeypatch.setenv("TAGLOOM_CACHE_GB", "0")
    with held(tmp_path / names[0], mapped=False), held(tmp_path / names[1]):
        trim_cache([])
    assert (tmp_path / names[1]).exists()
    trim_cache([])
    assert not any((tmp_path / name).exists() for name in names)


@pytest.fixture
def scan(monkeypatch):
    """Opens a file as a virus scanner does: it lets go as soon as anyone waits."""
    with ExitStack() as scanned:
        monkeypatch.setattr("tagloom.engine.files.time", MagicMock(sleep=lambda _: scanned.close()))
        yield lambda path: scanned.enter_context(held(path, mapped=False))


@WINDOWS
def test_a_scanner_does_not_keep_a_run_from_going_on(tmp_path, data, models, scan, monkeypatch):
    run = train_here(make_run(tmp_path / "run", data, models["sd15"], steps=1))
    scan(run.folder / "run.json")
    extend_run(run, 2)
    scan(run.extension_mark)
    assert steps_of(Account.read(train_here(run)).result) == 2
    run.stop_request.touch()
    scan(run.stop_request)
    monkeypatch.setattr("tagloom.engine.runs.worker.own_command", lambda *_: [sys.executable, "-c", ""])
    with Worker(run):
        assert not run.stop_request.exists()


@WINDOWS
@pytest.mark.parametrize("name", ["caption", "record"])
def test_a_scanner_does_not_keep_an_edit_from_being_undone(tagloom, tmp_path, scan, name):
    write(tmp_path, {"a.png": IMAGE})
    assert tagloom("edit", tmp_path, "--add_tags", "tram").code == 0
    scan(tmp_path / "a.txt" if name == "caption" else last_step(str(tmp_path)).record)
    assert tagloom("undo", tmp_path).code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]
