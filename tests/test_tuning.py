"""What tuning concludes, what it remembers, and what it shows meanwhile."""

import json
import re
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from kit import make_run, train_here

from tagloom.engine.families.parts.layers import uncompiled
from tagloom.engine.runs.account import Account
from tagloom.engine.training import doctor
from tagloom.engine.training.machine.hardware import Hardware
from tagloom.engine.training.machine.meta import fused_kernels
from tagloom.engine.training.placement import blocks
from tagloom.engine.training.tuning import trials
from tagloom.engine.training.tuning.timing import race

ON_CARD = {"device": "cuda", "resolution": 128, "steps": 2}


def said(run):
    return "\n".join(Account.read(run).progress.notes)


def raced(seed, gain, noise, drift=0.0, hiccup_at=None):
    """With a clock that is noisy, ever faster as a card warms up, and once interrupted."""
    random = np.random.default_rng(seed)
    calls = []

    def timer(seconds):
        calls.append(seconds)
        interruption = 3 if len(calls) == hiccup_at else 1
        return seconds * interruption * (1 - drift) ** len(calls) * random.lognormal(0, noise)

    return race(partial(timer, 1), partial(timer, 1 / gain)).gain, len(calls)


@pytest.mark.parametrize(("noise", "drift"), [(0.2, 0), (0.02, 0), (0.005, 0.1), (0.1, 0.1)])
def test_identical_code_is_seldom_found_faster(noise, drift):
    assert len([seed for seed in range(400) if raced(seed, 1, noise, drift)[0] > 1]) < 16


def test_a_true_gain_is_found_quickly_on_a_quiet_card_and_despite_an_interruption():
    for seed in range(50):
        assert raced(seed, 1.3, 0.003) == (pytest.approx(1.3, rel=0.02), 6)
        assert raced(seed, 1.3, 0.03, hiccup_at=seed % 6 + 1)[0] == pytest.approx(1.3, rel=0.08)


@pytest.mark.slow
def test_the_doctor_praises_no_attention_kernel_that_did_not_run(simulate, capsys):
    simulate(hollow=True)
    with fused_kernels():  # all attention is memory-efficient, whichever is asked for
        doctor.diagnose(Mock(answer=print))
    printed = capsys.readouterr().out
    assert "cuDNN's attention: changes nothing, it does not run" in printed
    assert "memory-efficient attention: changes nothing, torch takes it by itself" in printed
    assert "compiled blocks: works, and is no faster" in printed  # nothing is compiled on this card


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [True, False])
def test_launches_count_only_where_the_run_waits_for_them(simulate, tmp_path, data, flux_folder, monkeypatch, graphs):
    card = simulate()

    def quick_kernels_and_slow_python(function):
        def run(*arguments):
            card.host_seconds += 1
            result = function(*arguments)
            if card.capture:
                card.capture.seconds /= 2
            return result

        return run

    monkeypatch.setattr(blocks, "compiled", quick_kernels_and_slow_python)
    monkeypatch.setattr(trials, "_repays", lambda *_: True)
    run = train_here(make_run(tmp_path / "run", data, flux_folder, cuda_graphs=graphs, **ON_CARD))
    assert ("with compiled blocks" in said(run)) == graphs


@pytest.mark.slow
@pytest.mark.parametrize("wedges_the_card", [False, True])
def test_a_compiler_that_was_mended_is_used(simulate, tmp_path, data, flux_folder, monkeypatch, wedges_the_card):
    """After a failure that ends the process, only the doctor has it tried again."""

    def broken(*_):
        raise OSError("No C compiler was found")

    def notes(name):
        return said(train_here(make_run(tmp_path / name, data, flux_folder, cuda_graphs=False, **ON_CARD)))

    simulate()
    monkeypatch.setattr(trials, "_repays", lambda *_: True)
    monkeypatch.setattr(Hardware, "is_usable", lambda _: not wedges_the_card, raising=False)
    monkeypatch.setattr(blocks, "compiled", lambda _: broken)
    assert "No C compiler" in notes("broken")
    monkeypatch.setattr(blocks, "compiled", uncompiled)
    if wedges_the_card:
        assert re.search("No C compiler.*tagloom doctor", notes("remembered"))
        next(line for line in doctor._lines() if "capability" in line)
    assert "No C compiler" not in notes("mended")


@pytest.mark.slow
def test_graphs_are_proven_once_for_a_kind_of_run_with_a_count(simulate, tmp_path, data, flux_folder):
    card = simulate()

    def trained(name, **settings):
        card.replays = 0
        settings |= ON_CARD | {"steps": 3, "fixed_size": "128x128", "autotune": False, "cuda_graphs": True}
        run = train_here(make_run(tmp_path / name, data, flux_folder, **settings))
        assert "Replaying" in said(run)
        events = map(json.loads, run.events.read_text().splitlines())
        counts = [(event["done"], event["total"]) for event in events if event.get("phase") == "Tuning CUDA graphs"]
        return card.replays, counts, Account.read(run).progress.losses

    replays, counts, losses = trained("first")
    assert replays > 3
    assert counts == [(0, 2), (1, 2)]
    assert trained("again", save_every=2) == (2, [], losses)
    assert trained("another loss", loss="huber")[1] == counts
