"""Each fast way against the plain step, and the check that does the same on the user's card."""

import math
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product
from unittest.mock import Mock

import diffusers
import pytest
import torch
from kit import (
    blank_configs,
    gap,
    make_job,
    make_run,
    same_tensors,
    stepping,
    train_here,
    trained_weights,
    write_blank_model,
)
from torch._dynamo.backends.debugging import aot_eager_decomp_partition

from tagloom.engine.families.parts.layers import uncompiled
from tagloom.engine.runs.account import Account
from tagloom.engine.training.batch import Shape
from tagloom.engine.training.placement import blocks, swapping
from tagloom.engine.training.placement.compiling import compiled
from tagloom.engine.training.placement.packing import pack
from tagloom.engine.training.tuning import probe as probing
from tagloom.engine.training.tuning.int8 import layers_within_bound
from tagloom.engine.training.tuning.probe import Probe
from tagloom.engine.training.tuning.record import TuningRecord
from tagloom.engine.training.tuning.timing import Race
from tagloom.engine.training.tuning.trials import try_ways
from tagloom.engine.training.tuning.ways import fast_ways
from tagloom.engine.weights.eight_bit import EIGHT_BIT, INT8, Int8
from tagloom.engine.weights.storage import QuantisedLinear, quantised_layers

NEEDS_COMPILER = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")
NEEDS_INT8 = pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch has no 8-bit products on a CPU")
NEEDS_ANIMA = pytest.mark.skipif(not hasattr(diffusers, "AnimaTextConditioner"), reason="needs a newer diffusers")
ALL = ["sd15", "sdxl", "flux", pytest.param("anima", marks=NEEDS_ANIMA)]
ADAPTERS = {"lora": {}, "8-bit": {"base_8bit": True}, "full": {"mode": "full"}, "dora": {"dora": True}}
ADAPTERS["dropout"] = {"network_dropout": 0.2, "rank_dropout": 0.2, "module_dropout": 0.2}
ADAPTERS["lokr"] = {"mode": "lokr", "lokr_factor": 4, "rank": 2, "rank_dropout": 0.2}
ADAPTERS["loha"] = {"mode": "loha", "layers": "all"}
ONLY_FOR_SD = {
    "dora": {"conv_rank": 2},
    "lokr": {"conv_rank": 2, "train_norms": True},
    "dropout": {"train_norms": True},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")

    def folder(family):
        if not (root / family).exists():
            configs = blank_configs(family, tiny=True)
            if "unet" in configs:  # as in real ones, a norm's groups hold several channels
                configs["unet"]["block_out_channels"] = [96, 64]
            write_blank_model(root / family, family, configs)
        return root / family

    return folder


@pytest.fixture
def compilations(monkeypatch):
    """Traces and partitions as the real compiler does, but needs no C++ compiler. It lists the graphs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager_decomp_partition(graph, inputs)

    torch.compiler.reset()
    compiled.cache_clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    yield graphs
    compiled.cache_clear()


def probed(data, model, **settings):
    stepper, (step, *_) = stepping(make_job(data, model, resolution=128, batch_size=2, steps=1, **settings))
    return Probe(stepper.trainer.predictor, stepper.blocks, step.batches[0]), stepper.placement


def gradient(probe, placement):
    probe.follow(placement)
    with probe._nudged():
        return [probe.gradient(probe.batch) for _ in range(2 if placement.prefetch else 1)][-1]


def settings_of(family, adapter):
    return ADAPTERS[adapter] | (ONLY_FOR_SD.get(adapter, {}) if family.startswith("sd") else {})


def cases():
    for family in ("sd15", "sdxl", "flux", "anima"):
        for adapter in ADAPTERS:
            yield pytest.param(family, adapter, marks=[NEEDS_ANIMA] if family == "anima" else [])
    for family, adapter in product(("z_image", "flux2", "krea2"), ("lora", "loha")):
        yield pytest.param(family, adapter, marks=NEEDS_ANIMA)


@pytest.mark.parametrize(("family", "adapter"), list(cases()))
@pytest.mark.slow
def test_every_exact_way_gives_the_plain_gradient(data, tiny, family, adapter):
    probe, plain = probed(data, tiny(family), **settings_of(family, adapter))
    expected = gradient(probe, plain)
    every = tuple(range(plain.blocks))
    ways = [{"checkpointed": every}]
    if torch.__version__ >= "2.6":
        ways.append({"attention": "MATH"})
    if adapter != "full":  # swapping also ends the sharing of the text's keys and values
        ways += [{"swapped": every}, {"swapped": every, "prefetch": True}]
    if family.startswith("sd") and not (adapter == "full" or probe.predictor.settings.train_norms):
        ways.insert(0, {"channels_last": True})
    kernel = next(weight for weight in probe.predictor.model.denoiser.parameters() if weight.dim() > 1)
    for way in ways:
        assert gap(gradient(probe, replace(plain, **way)), expected) < 1e-4, way
        assert kernel.is_contiguous() != ("channels_last" in way)


@NEEDS_COMPILER
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "adapter"),  # tracing takes long, so the other adapters meet only the family with one kind of block
    [case for case in cases() if case.values[0] == "anima" or (case.values[0] != "sd15" and case.values[1] == "lora")],
)
def test_compiled_blocks_give_the_plain_gradient(data, tiny, compilations, family, adapter):
    probe, plain = probed(data, tiny(family), **settings_of(family, adapter))
    expected = gradient(probe, plain)
    assert gap(gradient(probe, replace(plain, compiled=True)), expected) < 1e-4
    assert compilations
    if adapter == "8-bit":
        swapped = replace(plain, swapped=(0, 1), int8_layers=tuple(quantised_layers(probe.predictor.model.denoiser)))
        assert gap(gradient(probe, replace(swapped, compiled=True)), gradient(probe, swapped)) < 0.02  # roundings flip


@NEEDS_COMPILER
@pytest.mark.slow
@pytest.mark.parametrize("family", ALL[1:])
def test_twenty_buckets_at_two_batch_sizes_compile_each_kind_of_block_at_most_thrice(data, tiny, compilations, family):
    """A graph break would be an error, since blocks are compiled whole."""
    probe, plain = probed(data, tiny(family))
    pack([weight for weight in probe.predictor.model.denoiser.parameters() if weight.dim() > 1])  # as on a card
    probe.follow(replace(plain, compiled=True))
    sides = [(16, 16), *((height, width) for height in (8, 12, 20, 24) for width in (8, 12, 16, 20, 28))][:20]
    for images, (height, width) in product((1, 2), sides):
        probe.gradient(probe.batch.stand_in(Shape(images, height, width)))
    kinds = Counter(str(sorted(n.name for n in g.graph.nodes if "parameters" in n.name)) for g in compilations)
    assert len(kinds) == {"sdxl": 2, "flux": 2, "anima": 1}[family]
    assert max(kinds.values()) <= 3, kinds.values()


def verdicts(probe, placement, record=None, passes=math.inf):
    ways = list(fast_ways(probe, placement, probe.batch, tries_all=True))
    return {v.way.title: v for v in try_ways(probe, placement, ways, record or TuningRecord(), passes, Mock())}


@pytest.fixture
def ever_faster(monkeypatch):
    """In place of the clock."""
    monkeypatch.setattr(probing, "seconds_of", lambda *_: 1)
    monkeypatch.setattr(probing, "race", lambda *_: Race(2, 1))


def plant(monkeypatch, way):
    def weakened(function):
        return lambda *arguments, **named: function(*arguments, **named).roll(1, -1)

    if way == "compiled blocks":
        monkeypatch.setattr(blocks, "compiled", weakened)
    elif way == "plain attention":
        monkeypatch.setattr(blocks, "_preferring", weakened(blocks._preferring))
    elif way == "the channels-last layout":
        monkeypatch.setattr(blocks, "_lay_out", lambda network, _: network.conv_out.weight.data.neg_())
    elif way == "8-bit products":
        monkeypatch.setattr(Int8, "forward", weakened(Int8.forward))
    else:  # the block computes before its weights have arrived
        send = swapping.Swapper._send

        def late(swapper, block, stream):
            send(swapper, block, stream)
            if block is not swapper._turn[0]:
                swapper._buffers[1].memory.data.zero_()

        monkeypatch.setattr(swapping.Swapper, "_send", late)


@NEEDS_COMPILER
@pytest.mark.parametrize(
    ("way", "settings"),
    [
        ("compiled blocks", {"compile": True}),
        ("plain attention", {}),
        ("the channels-last layout", {}),
        ("prefetching of swapped blocks", {"blocks_to_swap": 1000}),
        ("8-bit products", {"int8_products": True}),
    ],
)
def test_a_planted_fault_is_caught_and_a_sound_way_is_kept(data, models, monkeypatch, ever_faster, way, settings):
    monkeypatch.setattr(blocks, "compiled", uncompiled)
    probe, placement = probed(data, models["sd15"], **{"compile": False} | settings)
    before = probe.predictor.adapter.flat.clone()
    assert verdicts(probe, placement)[way].kept
    assert probe.predictor.adapter.flat.equal(before)
    plant(monkeypatch, way)
    found = verdicts(*probed(data, models["sd15"], **{"compile": False} | settings))[way]
    assert not found.kept
    assert re.fullmatch(f"Training without {way}: (it gave other gradients .*|.* over 3% off)\\.", found.describe())


@NEEDS_COMPILER
def test_a_slower_way_is_dropped_and_verdicts_are_remembered(data, models, monkeypatch):
    job = make_job(data, models["sd15"], compile=False)
    probe, placement = probed(data, models["sd15"], compile=False)
    record = partial(TuningRecord.of, job, job.settings, probe.predictor.hardware, placement)
    monkeypatch.setattr(probing, "race", Mock(side_effect=[Race(0.5, 2), Race(2, 0.5)]))
    for _ in range(2):
        found = verdicts(probe, placement, record())
        assert [(verdict.trial.gain, verdict.kept) for verdict in found.values()] == [(0.5, False), (2, True)]
        monkeypatch.setattr(probe, "measure", None)
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert not record().trials


@NEEDS_COMPILER
def test_only_a_long_run_is_compiled(data, models, monkeypatch, ever_faster):
    monkeypatch.setattr(blocks, "compiled", uncompiled)
    probe, placement = probed(data, models["sd15"])
    short, long = (verdicts(probe, placement, passes=passes)["compiled blocks"] for passes in (100, 10_000))
    assert (short.kept, long.kept) == (False, True)
    assert "too short" in short.describe()


@NEEDS_COMPILER
@pytest.mark.parametrize("is_later", [False, True])
def test_a_compiler_that_fails_at_once_or_later_does_not_end_the_run(tmp_path, data, models, monkeypatch, is_later):
    plain = train_here(make_run(tmp_path / "plain", data, models["sd15"], steps=6))

    def failing(function, *arguments, **named):
        if not is_later or Account.read(run).progress.losses:
            raise OSError("No C compiler was found.\nMany more lines")
        return function(*arguments, **named)

    monkeypatch.setenv("TAGLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(blocks, "compiled", lambda function: partial(failing, function))
    run = make_run(tmp_path / "run", data, models["sd15"], steps=6, compile=True)
    train_here(run)
    words = "since one failed" if is_later else "without compiled blocks"
    assert f"{words}: No C compiler was found." in Account.read(run).progress.notes[-1]
    assert same_tensors(trained_weights(run), trained_weights(plain))


@NEEDS_INT8
def test_8_bit_products_are_close_and_layers_with_outliers_do_without():
    torch.manual_seed(0)
    layer = QuantisedLinear.of(EIGHT_BIT, torch.randn(96, 256))
    x = torch.randn(64, 256)
    assert 0 < gap(INT8.forward(x, layer.weight, layer.scales), layer(x)) < 0.01
    gradient = torch.randn(64, 96)
    assert 0 < gap(INT8.backward(gradient, layer.weight, layer.scales), gradient @ (layer.weight * layer.scales)) < 0.01
    errors = {f"blocks.{block}.{name}": 0.01 for block in range(8) for name in ("qkv", "mlp.2")}
    errors |= {"blocks.3.qkv": 0.2, **{f"blocks.{block}.mlp.2": 0.05 for block in range(4, 8)}}
    assert layers_within_bound(errors) == tuple(f"blocks.{block}.qkv" for block in range(8) if block != 3)


@NEEDS_INT8
def test_a_run_with_8_bit_products_resumes_bit_for_bit(tmp_path, data, flux_folder):
    whole, broken, plain = (
        make_run(tmp_path / name, data, flux_folder, resolution=128, steps=4, base_8bit=True, int8_products=name != "c")
        for name in "abc"
    )
    train_here(train_here(broken, stop_after=2))
    assert same_tensors(trained_weights(train_here(whole)), trained_weights(broken))
    assert not same_tensors(trained_weights(train_here(plain)), trained_weights(broken))


@NEEDS_COMPILER
@pytest.mark.slow
def test_the_doctor_needs_no_checkpoint(tagloom):
    said = tagloom("doctor").out
    assert f"torch {torch.__version__}" in said
    assert "8-bit products: works" in said
