"""The report on what a run has learned. The demo model's pictures give the truth."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import caption, caption_set, gap, make_job, make_run, ready, train_here
from PIL import Image

from tagloom.engine.captions.caption import parse_caption
from tagloom.engine.demo import dataset as demo
from tagloom.engine.demo.model import write_model
from tagloom.engine.report.asking import report_on
from tagloom.engine.report.measuring import measure
from tagloom.engine.report.probes import choose_probes, distinct_captions
from tagloom.engine.report.report import Report
from tagloom.engine.report.responses import Response, verdict
from tagloom.engine.runs.setup import create_run
from tagloom.engine.settings.report import ReportSettings
from tagloom.engine.training.predictor import Predictor
from tagloom.engine.training.starting import load

PLANTED = {"zib/02.png": ("red", "blue"), "zib/07.png": ("green", "yellow"), "zib/14.png": ("yellow", "red")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    demo.write_dataset(folder / "data")
    write_model(folder / "model", "sd15")
    return folder


def measured(run, passes=20_000):
    measure(Mock(), str(run.folder), passes)
    return Report.read(run)


def texts(probes):
    return {
        probe.tag: (", ".join(probe.with_tag.pieces), ", ".join(probe.without_tag.pieces)) for probe in probes.chosen
    }


def test_a_pair_differs_in_one_tag_even_where_that_was_cut():
    probes = choose_probes(caption_set([caption("cat", "hat", "red", "sky")], trigger="zib", max_tokens=6), 100)
    assert probes.trigger == "zib"
    assert texts(probes) == {
        "zib": ("zib, cat, hat", "cat, hat"),
        "cat": ("zib, cat, hat", "zib, hat"),
        "hat": ("zib, cat, hat", "zib, cat"),
        "red": ("zib, red, cat", "zib, cat"),
        "sky": ("zib, sky, cat", "zib, cat"),
    }
    prose = caption_set([parse_caption("A photo of [trigger] on a wooden bench.")], trigger="zib").counted_by()
    assert texts(choose_probes(prose, 9))["zib"][1] == "A photo of on a wooden bench."


@given(st.lists(st.lists(st.sampled_from("abcdefgh"), unique=True), min_size=1, max_size=12), st.integers(0, 60))
def test_probes_stay_within_their_budget_and_begin_with_the_trigger(tags, most):
    probes = choose_probes(caption_set([caption("zib", *own) for own in tags]).counted_by(), most)
    assert len(distinct_captions(probes.chosen)) <= most
    assert all(probe.tag == "zib" for probe in probes.chosen[: len(tags)])
    if most >= sum(len(own) + 2 for own in tags):
        assert len(probes.chosen) == sum(len(own) + 1 for own in tags)


def test_the_error_is_the_spread_over_other_sets_of_images():
    random = np.random.default_rng(0)
    without = random.uniform(0.5, 2, (3000, 30))
    sets = [Response.of(own) for own in np.stack([without * random.normal(0.6, 0.1, without.shape), without], -1)]
    assert np.mean([one.response for one in sets]) == pytest.approx(0.4, abs=0.002)
    assert np.mean([one.error for one in sets]) == pytest.approx(np.std([one.response for one in sets]), rel=0.06)
    nothing = Response(9, 0, 0.001)
    cases = [Response(9, 0.5, 0.1), Response(9, 0.5, 0.3), Response(1, 0.5, None), nothing]
    assert [verdict(nothing, case, 0.05) for case in cases] == ["learned", "unclear", "unclear", "not learned"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd15", {"dora": True, "conv_rank": 2, "train_text_encoder": True}),
        ("sd15", {"mode": "lokr", "train_norms": True}),
        ("sd15", {"mode": "loha"}),
        ("sdxl", {"mode": "full", "train_text_encoder": True}),
        ("flux", {"alpha": 1}),
        ("flux", {"mode": "full"}),
    ],
)
def test_a_save_loads_as_it_was_trained_and_at_strength_0_as_the_base(
    tmp_path, data, models, flux_folder, family, settings
):
    model = models.get(family, flux_folder)
    run = train_here(make_run(tmp_path / "run", data, model, resolution=128, save_precision="fp32", **settings))
    fresh, (batch, *_) = ready(run.job())

    def prediction(predictor):
        with predictor.evaluating():
            text = predictor.encode(batch.tokens)
            return predictor.predict(batch.noise, torch.tensor([0.7]), text | batch.conditions)

    base = prediction(fresh.predictor)
    trained = prediction(load(run.job(), run.latest_state(), Mock()).trainer.predictor)
    for strength, expected in ((1, trained), (0, base)):
        fresh.adapter.load_save(run.result, strength)
        assert gap(prediction(fresh.predictor), expected) < 0.01 * gap(trained, base)


def test_it_keeps_to_its_passes_and_is_made_anew_only_for_other_saves(tmp_path, folder, tagloom, monkeypatch):
    settings = demo.SETTINGS | {"steps": 4, "save_every": 2, "sample_steps": 2}
    run = train_here(make_run(tmp_path / "run", folder / "data", folder / "model", **settings))
    passes = []
    predict = Predictor.predict
    monkeypatch.setattr(Predictor, "predict", lambda *given: passes.append(len(given[1])) or predict(*given))
    report = measured(run, 600)
    assert 570 < sum(passes) <= 600
    assert [Image.open(path).size for path in report.grids(run)] == [(72 + 2 * 196, 32 + 3 * 196)] * 4
    records = tagloom("report", run.folder, "--json").records
    assert list(records[0]) == ["step", "tag", "images", "response", "error"]
    assert [(record["step"], record["images"]) for record in records if record["tag"] == "a zib"] == [
        (step, 16) for step in (0, 2, 4)
    ]
    assert "Not measured within 600 passes" in tagloom("report", run.folder).out
    run.save_at(2).unlink()
    with pytest.raises(KeyboardInterrupt):
        report_on(run, ReportSettings(), Mock(side_effect=KeyboardInterrupt))
    run.result.unlink()
    assert "no saved model" in tagloom("report", run.folder).err


@pytest.mark.slow
def test_a_taught_word_responds_a_cut_one_does_not_and_wrong_tags_are_found(tmp_path, folder, tagloom):
    data = shutil.copytree(folder / "data", tmp_path / "data")
    for path in (data / "zib").glob("*.txt"):
        right, wrong = PLANTED.get(f"zib/{path.stem}.png", ("zib", "zib"))
        assert right in path.read_text()
        path.write_text(path.read_text().strip().replace(right, wrong) + ", plus sign of mine")
    settings = demo.SETTINGS | {"shuffle_tags": False, "keep_tags": 0, "max_tokens": 14, "save_every": 100}
    run = train_here(make_run(tmp_path / "run", data, folder / "model", **settings | {"sample_steps": 2}))
    found = {(record["tag"], record["step"]): record for record in tagloom("report", run.folder, "--json").records}
    assert found["a zib", 0]["response"] < 0
    assert found["a zib", 300]["response"] - 2 * found["a zib", 300]["error"] > 0.3
    assert found["plus sign of mine", 300]["response"] < 0.05
    report = Report.read(run)
    assert report.verdict("a zib") == "learned"
    assert report.verdict("plus sign of mine") == "not learned: never seen in training"
    assert {(one.name, one.tag) for one in report.suspects} == {(name, tags[1]) for name, tags in PLANTED.items()}


@pytest.mark.slow
@pytest.mark.parametrize("holds_out", [False, True])
def test_an_overtrained_save_is_not_chosen(tmp_path, folder, holds_out):
    """It is shown three red crosses, 400 times each."""
    settings = demo.SETTINGS | {"steps": 400, "batch_size": 3, "save_every": 25, "learning_rate": 2e-3}
    job = make_job(folder / "data" / "zib", folder / "model", **settings | {"sample_every": 400, "sample_steps": 1})
    rows = [0, 1, 2, 7, 10, 17] if holds_out else [0, 1, 2]
    examples = [job.captions.dataset.examples[row]._replace(multiply=1 if row < 3 else 0) for row in rows]
    if holds_out:  # never told of their colour, it makes every zib red
        examples[:3] = [example._replace(caption=caption("a zib")) for example in examples[:3]]
    job = replace(job, captions=job.captions.only(examples), pictures=tuple(job.pictures[row] for row in rows))
    report = measured(train_here(create_run(tmp_path / "run", job)), 1500)
    assert report.best.step <= 300
    if holds_out:
        assert report.held_out[report.steps.index(report.best.step)] < 0.9 * report.held_out[-1]
    else:
        assert report.drift_at(report.best.step) < report.drift_at(400)
