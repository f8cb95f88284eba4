import json
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
from kit import IMAGE, TAGLOOM, children_of, make_run, same_tensors, train_here, trained_weights, wait_for, write

from tagloom.engine.errors import TagloomError
from tagloom.engine.jobs.events import EventReader
from tagloom.engine.runs.run import Run
from tagloom.engine.runs.worker import Worker

RECIPE = ["--shuffle_tags", "--keep_tags", "1", "--seed", "5", "--max_tokens", "9"]


def test_logged_captions_equal_the_preview(tagloom, tmp_path, data, models):
    out = tmp_path / "my run.v2"
    flags = ["--epochs", 3, "--batch-size", 3, "--log-captions", *RECIPE]
    assert tagloom("train", "--data", data, "--model", models["sd15"], "--out", out, *flags).code == 0
    assert (out / "my run.v2.safetensors").is_file()
    preview = tagloom("captions", data, "--epochs", 3, "--json", *RECIPE)
    assert sorted((out / "captions.jsonl").read_text(encoding="utf-8").splitlines()) == sorted(preview.out.splitlines())
    assert len(preview.records) == 36
    assert list(preview.records[0]) == ["image", "epoch", "repeat", "caption", "tokens", "dropped"]
    assert any(record["dropped"] for record in preview.records)
    assert tagloom("captions", data, "--epoch", 2, "--json", *RECIPE).records == preview.records[24:]


def test_flags_in_any_spelling_and_a_config_file_agree(tagloom, tmp_path, data):
    config = (
        f"data: {data}\r\nshuffle-tags: yes\r\nkeep_tags: 1\r\nseed: 5\r\nmax_tokens: 70\r\nlearning_rate: 1e-4\r\n"
    )
    write(tmp_path, {"c.yaml": {"text": config, "encoding": "utf-8-sig"}})
    expected = tagloom("captions", data, *RECIPE).out
    for arguments in (
        ["--shuffle-tags", data, "--keep-tags=1", "--seed", 5, "--max-tokens", 9],
        [f'"{data}"', *RECIPE, "--shuffle_tags", "true"],
        ["--config", tmp_path / "c.yaml", "--max_tokens", 9],
    ):
        assert tagloom("captions", *arguments).out == expected
    off = {tagloom("captions", data, *RECIPE, flag).out for flag in ("--no-shuffle-tags", "--shuffle_tags=false")}
    assert len(off - {expected, ""}) == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data", "nowhere"], "no such folder"),
        (["--data", "empty"], "no images"),
        (["--model", "nothing.safetensors"], "no such model"),
        (["--model", "empty/notes.txt"], "not a checkpoint"),
        (["--model", "old.ckpt"], ".safetensors"),
        (["--preset", "full", "--mode", "lora"], "preset full"),
        (["--optimizer", "prodigy", "--learning_rate", "1e-4"], "Leave learning_rate out"),
        (["--fused_backward"], "for the mode full"),
        (["--fused_backward", "--mode", "full", "--accumulation", "2"], "no accumulation"),
        (["--min_timestep", "500", "--max_timestep", "500"], "below max_timestep"),
        (["--schedule", "cosine", "--total_steps", "5"], "total_steps"),
        (["--validation_images", "12"], "there are 12 images"),
        (["--initial_lora", "empty/notes.txt"], "no such LoRA"),
        (["--regularisation_data", "empty"], "no images"),
        (["--model", "empty"], "not a diffusers folder"),
        (["--out", "empty"], "nothing is overwritten"),
        (["--out", "old.ckpt/run"], "cannot be written"),
        (["--rank", "0"], "a whole number from 1"),
        (["--steps", "2.5"], "whole number"),
        (["--learning_rate", "nan"], "learning_rate"),
        (["--resolution", "100"], "multiple of 8"),
        (["--max_tokens", "100"], "150, 225 or 300"),
        (["--mode", "dora"], "lora or full"),
        (["--clip_skip", "9"], "clip_skip"),
        (["--caption_encoding", "klingon"], "gbk"),
        (["--shufle_tags"], "'shuffle_tags'"),
        (["--steps"], "needs a value"),
        (["stray"], "stray"),
        (["--config", "bad.yaml"], "line 2: unknown setting 'lerning_rate'. Did you mean 'learning_rate'"),
        (["--config", "none.yaml"], "none.yaml"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tagloom, tmp_path, monkeypatch, data, models, flags, words):
    monkeypatch.chdir(
        write(tmp_path, {"empty/notes.txt": "hi", "old.ckpt": "x", "bad.yaml": "rank: 2\nlerning_rate: 1"})
    )
    before = sorted(tmp_path.rglob("*"))
    result = tagloom("train", "--data", data, "--model", models["sd15"], "--out", "run", *flags)
    assert result.code == 1
    assert len(result.err.strip().splitlines()) == 1
    assert words in result.err
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.windows
def test_an_existing_run_is_never_overwritten(tagloom, tmp_path, data, models):
    run = train_here(make_run(tmp_path / "run", data, models["sd15"]))
    before = run.result.read_bytes()
    assert "tagloom resume" in tagloom("train", "--data", data, "--model", models["sd15"], "--out", run.folder).err
    assert "Finished at step 3" in tagloom("resume", run.folder).out
    assert run.result.read_bytes() == before
    assert "not a run folder" in tagloom("resume", data).err
    (run.folder / "run.json").write_text('{"format": 99}')
    assert "newer Tagloom" in tagloom("resume", run.folder).err


@pytest.mark.windows
def test_previews_load_no_torch_and_print_utf8_in_any_locale(tmp_path):
    write(tmp_path, {"猫.png": IMAGE, "猫.txt": "猫, b"})
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-X", "importtime", TAGLOOM[1], "captions", tmp_path, "--json"]
    result = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert '"caption": "猫, b"' in result.stdout.decode("utf-8")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"torch", "diffusers", "transformers", "gradio", "huggingface_hub"}


def training(run):
    return wait_for(lambda: len(EventReader(run.events).read().losses) > 1)


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_a_run_saves_when_its_starter_ends_and_resumes_exactly(tagloom, tmp_path, data, models, ending):
    run = make_run(tmp_path / "run", data, models["sd15"], steps=60)
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(
        [*TAGLOOM, "resume", run.folder], stdout=subprocess.PIPE, text=True, preexec_fn=heed
    ) as starter:
        training(run)
        (worker,) = children_of(starter)
        starter.send_signal(getattr(signal, ending))
        assert ("tagloom resume" in starter.stdout.read()) == (ending == "SIGINT")
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 20)
    assert 0 < run.latest_state().step < 60
    assert tagloom("resume", run.folder).code == 0
    unbroken = train_here(make_run(tmp_path / "unbroken", data, models["sd15"], steps=60))
    assert same_tensors(trained_weights(run), trained_weights(unbroken))


@pytest.mark.windows
def test_a_run_has_one_worker_and_a_dead_one_is_a_failure(tmp_path, data, models, monkeypatch):
    monkeypatch.setattr("tagloom.engine.runs.worker.LOCK_PATIENCE", 0.1)
    run = make_run(tmp_path / "run", data, models["sd15"], steps=10**6)
    with Worker(run) as worker:
        training(run)
        with pytest.raises(TagloomError, match="being trained"):
            Worker(run)
        worker.kill()
        with pytest.raises(TagloomError, match="worker died"):
            list(worker.follow())


@pytest.mark.windows
def test_a_stop_before_the_first_step_ends_the_worker(tmp_path, data, models):
    with Worker(make_run(tmp_path / "run", data, models["sd15"])) as worker:
        worker.stop()
        assert list(worker.follow())[-1].describe() == "Stopped at step 0."


@pytest.mark.slow
def test_a_hosts_broken_peft_does_not_matter(tagloom, tmp_path, data, models, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write(tmp_path / "site", {"peft.py": "import absent_module"})))
    result = tagloom("train", "--data", data, "--model", models["sd15"], "--out", tmp_path / "run", "--steps", 1)
    assert result.code == 0, result.err


def test_a_broken_diffusers_names_the_remedy(tagloom, tmp_path, data, models, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write(tmp_path / "site", {"diffusers.py": "import absent_module"})))
    result = tagloom("train", "--data", data, "--model", models["sd15"], "--out", tmp_path / "run")
    assert result.code == 1
    assert "absent_module" in result.err
    assert "Install a diffusers" in result.err


@pytest.mark.slow
def test_the_demo_trains_a_model_that_diffusers_loads(tagloom, tmp_path):
    from diffusers import DiffusionPipeline

    result = tagloom("demo", "--out", tmp_path, "--family", "sdxl")
    assert result.code == 0
    assert str(Run(tmp_path / "run").result) in result.out
    assert json.loads((tmp_path / "run" / "run.json").read_text())["settings"]["resolution"] == 64
    assert "nothing is overwritten" in tagloom("demo", "--out", tmp_path).err
    pipeline = DiffusionPipeline.from_pretrained(tmp_path / "model")
    assert pipeline("a circle", num_inference_steps=1).images[0].size == (64, 64)


def test_an_unknown_command_is_named_whatever_flags_follow(tagloom):
    assert "Unknown command 'chek'. Did you mean 'check'?" in tagloom("chek", "--json").err
