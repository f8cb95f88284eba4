"""Which fast ways work on this machine, and what each gains, tried on a slice of a UNet with random weights."""

import math
import platform
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

import psutil
import torch
from torch import Tensor

from ..families.checkpoint import Checkpoint
from ..families.sd.blank import trial_configs
from ..families.table import DEFAULT_FAMILY, open_model
from ..jobs.serving import JobContext
from ..settings import TrainSettings
from ..settings.tokenizers import CHUNK_TOKENS
from .batch import Batch
from .conditions import DrawnImage
from .machine.hardware import Hardware, choose_hardware, wait_for_cards
from .placement.loading import load_predictor
from .placement.placement import Placement
from .placement.planner import Planned
from .step import Trainer
from .stepper import GraphRequest, Stepper
from .tuning.probe import Probe
from .tuning.record import Trial, TuningRecord, versions
from .tuning.recorder import CudaRecorder
from .tuning.timing import LEAST_GAIN
from .tuning.trials import try_ways
from .tuning.ways import INT8_PRODUCTS, PREFETCHING, fast_ways

_PATIENCE = 100  # seconds, after which no further way is begun


def diagnose(context: JobContext) -> None:
    wait_for_cards(TrainSettings(), context)
    context.count("Trying the fast ways")
    for line in _lines():
        context.answer(line)


def _lines() -> Iterator[str]:
    deadline = time.monotonic() + _PATIENCE
    TuningRecord.forget_failures()
    settings = DEFAULT_FAMILY.complete(TrainSettings(), 512)
    hardware = choose_hardware(settings)
    yield ", ".join(f"{package} {version}" for package, version in versions().items())
    ram = psutil.virtual_memory().total / 2**30
    yield f"Python {platform.python_version()} on {platform.platform()}, {ram:.0f} GB of RAM"
    on_card = hardware.device.type == "cuda"
    if on_card:
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
        memory = f"{free:.1f} of {total:.1f} GB free"
        yield f"{hardware.describe()}, {memory}, capability {capability}, CUDA {torch.version.cuda}"
    else:
        yield f"{hardware.describe()}. This torch finds no NVIDIA GPU. If you have one, install a torch with CUDA."
        settings = replace(settings, compile=False, resolution=128)  # more would be slow, and say nothing about a GPU

    recorder = CudaRecorder() if on_card else None

    def verdicts(stepper: Stepper, like: Batch, titles: Collection[str] = ()) -> Iterator[str]:
        placement = stepper.placement
        probe = Probe(stepper.trainer.predictor, stepper.blocks, like, None if placement.swapped else recorder)
        ways = [way for way in fast_ways(probe, placement, like, True) if not titles or way.title in titles]
        if time.monotonic() > deadline:
            return
        for verdict in try_ways(probe, placement, ways, TuningRecord(), math.inf, lambda *_: None):
            placement = verdict.placement
            yield _line(verdict.way.title, verdict.trial)
            if time.monotonic() > deadline:
                break
        stepper.follow(placement)

    stepper, like = _random_model(settings, hardware, Placement(1))
    yield from verdicts(stepper, like)
    if recorder:
        request = GraphRequest(like, lambda _: [like.shape], recorder, TuningRecord())
        yield _line("CUDA graphs", stepper.replay(request, 1))
    lean = replace(stepper.placement, graphs=False, channels_last=False, storage="eight_bit", swapped=(0, 1, 2))
    stepper, like = _random_model(settings, hardware, lean)
    yield from verdicts(stepper, like, (PREFETCHING, INT8_PRODUCTS))
    if time.monotonic() > deadline:
        yield "Time ran out, so some ways may be missing. Run it again: what was compiled is kept."


def _line(title: str, trial: Trial) -> str:
    if trial.failure:
        return f"  {title}: not used, {trial.failure}"
    if trial.idle:
        return f"  {title}: changes nothing, {trial.idle}"
    if trial.gain < LEAST_GAIN:
        return f"  {title}: works, and is no faster"
    return f"  {title}: works, {trial.gain:.2f} times as fast"


def _random_model(settings: TrainSettings, hardware: Hardware, placement: Placement) -> tuple[Stepper, Batch]:
    configs = trial_configs(tiny=hardware.device.type != "cuda")
    model = open_model(Checkpoint("", "", DEFAULT_FAMILY.name, settings.resolution, 1, configs), settings)
    model.read = partial(_random_weights, hardware.device)
    predictor, blocks = load_predictor(model, settings, hardware, placement, seed=0)
    with torch.no_grad():
        tokens = torch.arange(CHUNK_TOKENS).view(1, 1, -1)
        text = predictor.encode(tokens)
    like = Batch.of([DrawnImage.blank(model, settings.resolution, settings.resolution)], tokens, text, settings)
    stepper = Stepper(Trainer(predictor, seed=0), blocks, Planned(placement), print)
    return stepper, like.stand_in(like.shape)


def _random_weights(device: torch.device, _: str, expected: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, like in expected.items():
        if like.dim() > 1:
            yield name, torch.randn(like.shape, device=device) / math.sqrt(3 * like[0].numel())
        else:
            yield name, torch.full(like.shape, 1.0 if name.endswith("weight") else 0.0)
