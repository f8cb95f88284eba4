"""Running a tagger, as a job. Images are prepared as in SmilingWolf's wdv3_jax.py."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..ahead import ahead
from ..dataset.images.loading import load_pixels
from ..dataset.survey import THREADS
from ..errors import TagloomError
from ..families.checkpoint import read_json
from ..jobs.serving import JobContext
from ..settings import TrainSettings
from ..settings.editing import TaggerSettings
from ..training.machine.hardware import choose_hardware, wait_for_cards
from .files import CHARACTER, GENERAL, find_tagger

_BATCH = 8


class Tagger(NamedTuple):
    side: int
    batch_size: int
    device: str
    predict: Callable[[np.ndarray], np.ndarray]  # from RGB bytes [image, side, side, 3] to a chance for each label


def tag(context: JobContext, values: dict[str, Any], images: list[str]) -> None:
    """It answers for each image, with its `tags` or an `error`."""
    settings = TaggerSettings(**values)
    context.count("Loading the tagger")
    files = find_tagger(settings.tagger)
    labels = files.labels()
    if files.weights.suffix.lower() == ".onnx":
        tagger = _onnx_tagger(files.weights, context)
    else:
        tagger = _timm_tagger(files.weights, context)
    limits = {GENERAL: settings.threshold, CHARACTER: settings.character_threshold}
    thresholds = np.array([limits.get(label.category, 1) for label in labels])
    context.count(f"Tagging on {tagger.device}")
    for chances in _chances(tagger, images):
        if isinstance(chances, str):
            context.answer({"error": chances})
            continue
        if len(chances) != len(labels):
            cause = f"lists {len(labels)} tags, and its model gives {len(chances)}"
            raise TagloomError(cause, "Use its own list.", files.listing)
        found = np.flatnonzero(chances > thresholds)
        surest_first = found[np.argsort(-chances[found], kind="stable")]
        context.answer({"tags": {labels[number].tag: round(float(chances[number]), 3) for number in surest_first}})


def _chances(tagger: Tagger, images: list[str]) -> Iterator[np.ndarray | str]:
    """For each image those of all labels, or why it cannot be read."""
    prepared = ahead(partial(_prepared, tagger.side), images, THREADS, 2 * _BATCH)
    while group := list(islice(prepared, tagger.batch_size)):
        readable = [one for one in group if not isinstance(one, str)]
        predicted = iter(tagger.predict(np.stack(readable)) if readable else ())
        for one in group:
            yield one if isinstance(one, str) else next(predicted)


def square(image: Image.Image, side: int) -> Image.Image:
    """In the middle of a white square. A very long image is shrunk first, since its square would not fit the RAM."""
    if (factor := max(image.size) // (8 * side)) > 1:
        image = image.reduce(factor)
    longest = max(image.size)
    canvas = Image.new("RGB", (longest, longest), "white")
    canvas.paste(image, ((longest - image.width) // 2, (longest - image.height) // 2))
    return canvas.resize((side, side), Image.Resampling.BICUBIC)


def _prepared(side: int, path: str) -> np.ndarray | str:
    try:
        return np.asarray(load_pixels(path, partial(square, side=side), at_least=2 * side))
    except TagloomError as error:
        return str(error)


def _timm_tagger(weights: Path, context: JobContext) -> Tagger:
    import timm

    path = weights.with_name("config.json")
    config = read_json(path)
    wait_for_cards(TrainSettings(), context)
    hardware = choose_hardware(TrainSettings())
    try:
        # Not create_model, and no `pretrained` options: those could name a pickle or another address.
        arguments = {name: value for name, value in config.get("model_args", {}).items() if "pretrained" not in name}
        model = timm.models.model_entrypoint(config["architecture"])(num_classes=config["num_classes"], **arguments)
        model.load_state_dict(load_file(weights))
        preparation = config["pretrained_cfg"]
        mean, deviation = (torch.tensor(preparation[name], device=hardware.device) for name in ("mean", "std"))
        side = preparation["input_size"][-1]
    except (KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise TagloomError(f"not a tagger that this timm can build ({str(error)[:80]})", "Update timm.", path) from None
    model.to(hardware.device).eval()

    @torch.no_grad()
    def predict(pixels: np.ndarray) -> np.ndarray:
        normalised = (torch.from_numpy(pixels).to(hardware.device) / 255 - mean) / deviation
        with nullcontext() if hardware.precision == "fp32" else hardware.autocast():
            return model(normalised.flip(3).permute(0, 3, 1, 2)).float().sigmoid().cpu().numpy()  # it reads BGR

    return Tagger(side, _BATCH, hardware.describe(), predict)


def _onnx_tagger(weights: Path, context: JobContext) -> Tagger:
    import onnxruntime

    available = onnxruntime.get_available_providers()
    providers = [
        name for name in ("CUDAExecutionProvider", "DmlExecutionProvider", "CPUExecutionProvider") if name in available
    ]
    if providers != ["CPUExecutionProvider"]:
        context.claim_gpus()
    try:
        session = onnxruntime.InferenceSession(str(weights), providers=providers)
        (given,) = session.get_inputs()
        batch, side, _, _ = given.shape
    except Exception as error:  # its errors have no common class
        raise TagloomError(f"not a WD tagger ({str(error)[:80]})", "Download it again.", weights) from None

    def predict(pixels: np.ndarray) -> np.ndarray:
        return session.run(None, {given.name: pixels[..., ::-1].astype(np.float32)})[0]

    device = session.get_providers()[0].removesuffix("ExecutionProvider")
    return Tagger(side, 1 if isinstance(batch, int) else _BATCH, device, predict)
