"""The one way to run a job, tried with jobs from outside the engine."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from kit import make_run, wait_for

from tagloom.engine.errors import TagloomError
from tagloom.engine.jobs.events import EventWriter
from tagloom.engine.jobs.gpu_lock import gpu_holder
from tagloom.engine.jobs.kind import JobKind
from tagloom.engine.jobs.running import job_answers, run_job
from tagloom.engine.jobs.serving import JobContext
from tagloom.engine.training.machine import hardware
from tagloom.ui.background import Chore, GpuTurn

pytestmark = pytest.mark.windows
HOLD = JobKind("a made-up job", "made_up_jobs:hold")


class Cancelled(Exception):
    pass


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def kind(name):
    return JobKind("a made-up job", f"made_up_jobs:{name}")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_answers_in_order_and_shows_its_progress():
    shown = []
    answers = run_job(kind("spell"), "猫 é", watch=lambda *progress: shown.append(progress))
    assert answers == [{"letter": letter} for letter in "猫 é"]
    assert shown[-1] == ("Spelling", 3, 3)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("refusal", "^too dark. Turn on the light.$"),
        ("missing", "Tagloom needs absent_package for this"),
        ("fault", "^ZeroDivisionError: a fault$"),
        ("death", r"died \(exit code 3\)"),
    ],
)
def test_a_failure_names_its_cause_and_loses_no_answer(how, words):
    answers = job_answers(kind("fail"), how)
    assert next(answers) == "so far"
    with pytest.raises(TagloomError, match=words):
        next(answers)


def test_it_gets_none_of_the_hosts_allocator_or_ranks(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("HF_HOME", "kept")
    (environment,) = run_job(kind("environment"))
    assert not {"PYTORCH_CUDA_ALLOC_CONF", "WORLD_SIZE"} & environment.keys()
    assert environment["HF_HOME"] == "kept"


def test_jobs_take_turns_on_a_card_and_another_card_is_free(tmp_path, monkeypatch):
    release = tmp_path / "release"
    exited = str(tmp_path / "exited")
    phases = []

    def releasing(phase, *_):
        phases.append(phase)
        if phase.startswith("Waiting"):
            release.touch()

    with closing(job_answers(kind("linger"), str(release), exited)) as first, ThreadPoolExecutor() as pool:
        next(first)
        assert gpu_holder() == "a made-up job"
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
        assert run_job(HOLD, 1, str(tmp_path))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        pool.submit(list, first)
        assert run_job(kind("look"), exited, watch=releasing) == [True]
    assert "Waiting for the GPU, which a made-up job is using" in phases
    assert phases[-1] == "Starting"
    assert gpu_holder() is None


def test_cancelling_ends_a_job_that_waits_and_one_that_works(tmp_path):
    def cancelling(phase, *_):
        if phase.startswith("Waiting"):
            raise Cancelled

    with closing(job_answers(HOLD, 1, str(tmp_path / "never"))) as first:
        pid = next(first)
        with pytest.raises(Cancelled):
            run_job(HOLD, 1, str(tmp_path / "never"), watch=cancelling)
        assert not is_gone(pid)
    wait_for(lambda: is_gone(pid) and gpu_holder() is None)


def test_a_job_ends_with_a_starter_that_is_killed(tmp_path):
    script = (
        "import os; from tagloom.engine.jobs.running import JobKind, job_answers;"
        f"answers = job_answers({HOLD!r}, 1, 'never'); print(next(answers), flush=True); os._exit(1)"
    )
    pid = int(subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).stdout)
    wait_for(lambda: is_gone(pid) and gpu_holder() is None)


@pytest.mark.parametrize(("device", "holder"), [("cpu", None), ("cuda", "a run")])
def test_only_work_on_a_card_takes_the_lock(tmp_path, data, models, monkeypatch, device, holder):
    monkeypatch.setattr(hardware.torch.cuda, "is_available", lambda: True)
    run = make_run(tmp_path / "run", data, models["sd15"], device=device)
    seen = []

    def work(context):
        hardware.wait_for_cards(run.settings(), context)
        seen.append(gpu_holder())

    assert JobContext("a run", EventWriter(run.events), None).carry_out(work, str)
    assert seen == [holder]
    assert gpu_holder() is None


def test_the_tab_refuses_a_second_job_of_its_own_or_of_another_program(tmp_path):
    turn = GpuTurn()
    with turn.taken("the doctor"), pytest.raises(TagloomError, match="in use by the doctor"):
        Chore("the tagger", turn).start(lambda watch: "")
    with closing(job_answers(HOLD, 1, str(tmp_path / "never"))) as other:
        next(other)
        with pytest.raises(TagloomError, match="in use by a made-up job"):
            turn.take("a run")
    assert turn.holder is None
