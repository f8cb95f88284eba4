"""Training in fp16, as on an RTX 20 card, with models that overflow it. fp32 is the measure."""

import math
from dataclasses import replace

import diffusers
import pytest
import torch
from kit import blank_configs, gap, make_job, make_run, same_tensors, stepping, train_here, write_blank_model
from overflowing import write_overflowing_model
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

from tagloom.engine.errors import TagloomError
from tagloom.engine.families.parts import layers
from tagloom.engine.families.table import FAMILIES
from tagloom.engine.runs.account import Account
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.placement.footprint import Workload, count_footprint
from tagloom.engine.training.tuning.probe import Probe
from tagloom.engine.weights.storage import quantised_layers

pytestmark = pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch has no fp16 training on a CPU")
NEEDS_NEWER = pytest.mark.skipif(not hasattr(diffusers, "Krea2Transformer2DModel"), reason="needs a newer diffusers")
IN_FP16 = [
    "flux",
    pytest.param("anima", marks=NEEDS_NEWER),
    pytest.param("flux2", marks=[NEEDS_NEWER, pytest.mark.slow]),
    pytest.param("krea2", marks=[NEEDS_NEWER, pytest.mark.slow]),
]
LARGEST = torch.finfo(torch.float16).max
ADAPTERS = {
    "every layer": {"layers": "all"},
    "8-bit": {"base_8bit": True},
    "dora": {"dora": True},
    "dropout": {"network_dropout": 0.2, "rank_dropout": 0.2, "module_dropout": 0.2},
    "lokr": {"mode": "lokr", "lokr_factor": 4, "rank": 2},
    "loha": {"mode": "loha", "layers": "all"},
    "full": {"mode": "full"},
}


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    root = tmp_path_factory.mktemp("overflowing")

    def folder(family):
        if not (root / family).exists():
            write_overflowing_model(root / family, family)
        return root / family

    return folder


def probed(data, model, precision, **settings):
    stepper, (step,) = stepping(make_job(data, model, resolution=128, steps=1, precision=precision, **settings))
    return Probe(stepper.trainer.predictor, stepper.blocks, step.batches[0]), stepper.placement


def prediction(probe):
    with probe._nudged(), probe.predictor.evaluating():
        return probe.predictor.predict(probe.batch.noise, torch.tensor([0.4]), probe.batch.text)


def gradient(probe):
    """With the loss scale that leaves each of these few latents the share that it has at 1024 px."""
    scale = 2**16 / 64
    adapter = probe.predictor.adapter
    with probe._nudged(), adapter.bound():
        found = torch.autograd.grad(scale * probe.predictor.loss(probe.batch), adapter.leaves, allow_unused=True)
    return torch.cat([part.flatten() for part in found if part is not None])


def peaks_of(modules):
    """A list that fills with the largest number of each output."""
    peaks = []

    def note(_, __, output):
        outputs = output if isinstance(output, tuple) else [output]
        peaks.extend(part.abs().max().item() for part in outputs if torch.is_tensor(part))

    for module in modules:
        module.register_forward_hook(note)
    return peaks


@pytest.mark.parametrize("family", IN_FP16)
def test_a_model_that_overflows_fp16_gives_the_text_prediction_and_gradient_of_fp32(data, overflowing, family):
    exact, _ = probed(data, overflowing(family), "fp32")
    half, _ = probed(data, overflowing(family), "fp16")
    stream = peaks_of(exact.predictor.model.blocks()[-1:])
    encoders = torch.nn.ModuleDict(exact.predictor.model.text_encoders)
    within_encoders = peaks_of(encoders.modules())
    exact.predictor.encode(exact.batch.tokens)  # again, for the hooks

    assert gap(half.batch.text["states"], exact.batch.text["states"]) < 0.003
    assert gap(prediction(half), prediction(exact)) < 0.005
    assert gap(gradient(half), gradient(exact)) < 0.01
    assert min(stream) > LARGEST
    assert max(within_encoders) > LARGEST

    model = half.predictor.model
    assert {weight.dtype for weight in model.denoiser.parameters()} == {torch.float16}
    encoders = torch.nn.ModuleDict(model.text_encoders)
    assert {weight.element_size() for weight in encoders.parameters() if weight.dim() > 1} == {2}


@pytest.mark.slow
@pytest.mark.parametrize("family", IN_FP16[:2])
def test_diffusers_in_fp16_fails_on_those_models(overflowing, family):
    kind = getattr(diffusers, FAMILIES[family].transformer_class)
    is_finite = {}
    for dtype in (torch.float32, torch.float16):
        network = kind.from_pretrained(overflowing(family) / "transformer", torch_dtype=dtype)
        torch.manual_seed(0)
        time = torch.tensor([0.4], dtype=dtype)
        if family == "flux":
            inputs = [torch.randn(shape).to(dtype) for shape in ((1, 4, 64), (1, 4, 16), (1, 32))]
            output = network(*inputs, time, torch.zeros(4, 3), torch.zeros(4, 3), time)
        else:
            network.register_to_config(concat_padding_mask=False)  # it would need torchvision
            output = network(torch.randn(1, 17, 1, 4, 4).to(dtype), time, torch.randn(1, 4, 32).to(dtype))
        is_finite[dtype] = bool(output.sample.isfinite().all())
    assert is_finite == {torch.float32: True, torch.float16: False}


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("family", IN_FP16)
def test_every_adapter_gives_the_gradient_of_fp32_wherever_its_blocks_are(data, overflowing, family, adapter):
    exact, _ = probed(data, overflowing(family), "fp32", **ADAPTERS[adapter])
    half, plain = probed(data, overflowing(family), "fp16", **ADAPTERS[adapter])
    found = gradient(half)
    assert gap(found, gradient(exact)) < 0.03
    every = tuple(range(plain.blocks))
    placements = [replace(plain, checkpointed=every)]
    if adapter != "full":
        placements.append(replace(plain, swapped=every))
    for placement in placements:
        half.follow(placement)
        assert gap(gradient(half), found) < 1e-4
    if adapter == "8-bit":
        half.follow(replace(placement, int8_layers=tuple(quantised_layers(half.predictor.model.denoiser))))
        assert 0 < gap(gradient(half), found) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("family", IN_FP16)
def test_a_run_learns_and_draws_as_in_fp32_and_resumes_exactly(tmp_path, data, overflowing, family):
    options = {"resolution": 128, "steps": 6, "warmup_steps": 0, "learning_rate": 0.01, "validation_images": 2}
    options |= {"samples": True, "sample_steps": 2}

    def run(name, precision):
        return make_run(tmp_path / name, data, overflowing(family), precision=precision, **options)

    exact = train_here(run("exact", "fp32"))
    half = train_here(run("half", "fp16"))
    broken = train_here(train_here(run("broken", "fp16"), stop_after=3))
    assert same_tensors(load_file(half.result), load_file(broken.result))

    expected, found = (Account.read(one).progress.validation for one in (exact, half))
    assert found[0] == pytest.approx(expected[0], rel=0.002)
    assert found[6] < found[0]
    pictures = [Image.open(min(one.folder.glob("samples/*"))).convert("L").tobytes() for one in (exact, half)]
    assert math.dist(*pictures) < math.sqrt(len(pictures[0]))  # within one of 255 levels


def test_the_plan_counts_the_wider_stream(data, overflowing):
    job = make_job(data, overflowing("flux"), resolution=128)
    fp16, bf16 = (count_footprint(job.checkpoint, job.settings, Workload(128, 128), name) for name in ("fp16", "bf16"))
    assert fp16.weights == bf16.weights
    assert fp16.activations.inputs[-1] == 2 * bf16.activations.inputs[-1]


def test_a_torch_that_squares_in_fp16_still_normalises_large_queries(monkeypatch):
    def as_in_torch_2_4(x, shape, weight, eps):
        normalised = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return normalised if weight is None else normalised * weight

    norm = torch.nn.RMSNorm(8, eps=1e-6)
    norm.weight.data.uniform_(0.5, 2)
    query = 1000 * torch.randn(4, 8)
    expected = norm(query)
    monkeypatch.setattr(functional, "rms_norm", as_in_torch_2_4)
    monkeypatch.setattr(layers, "_RMS_NORM_WIDENS", False)
    assert gap(layers.rms_norm(norm, query.half()).float(), expected) < 0.002


@NEEDS_NEWER
def test_z_image_alone_is_refused_in_fp16_whoever_chose_it(tmp_path, data):
    refused = {}
    for name, family in FAMILIES.items():
        family.check_precision(TrainSettings(), "bf16")
        family.check_precision(TrainSettings(precision="fp32"), "fp32")
        try:
            family.check_precision(TrainSettings(), "fp16")
        except TagloomError as error:
            refused[name] = str(error)
    assert list(refused) == ["z_image"]
    assert "this card has no bf16. Start a new run with precision fp32" in refused["z_image"]
    write_blank_model(tmp_path, "z_image", blank_configs("z_image", tiny=True))
    with pytest.raises(TagloomError, match=r"overflows in fp16\. Set precision to auto"):
        make_job(data, tmp_path, precision="fp16")
