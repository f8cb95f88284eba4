"""Running a tagger, in a process of its own. Images are prepared as in SmilingWolf's wdv3_jax.py."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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
from ..settings import TrainSettings
from ..training.machine.hardware import choose_hardware
from .files import CHARACTER, GENERAL, find_tagger

_BATCH = 8


class Network(NamedTuple):
    side: int
    batch_size: int
    device: str
    predict: Callable[[np.ndarray], np.ndarray]  # from RGB bytes [image, side, side, 3] to a chance for each label


def print_tags(request_file: str) -> None:
    """A line of JSON that names the device, and then one for each image."""
    request = json.loads(Path(request_file).read_bytes())
    files = find_tagger(request["tagger"])
    labels = files.labels()
    network = _onnx_network(files.weights) if files.weights.suffix.lower() == ".onnx" else _timm_network(files.weights)
    limits = {GENERAL: request["threshold"], CHARACTER: request["character_threshold"]}
    thresholds = np.array([limits.get(label.category, 1) for label in labels])
    print(json.dumps({"device": network.device}), flush=True)
    prepared = ahead(partial(_prepared, network.side), request["images"], THREADS, 2 * _BATCH)
    while group := list(islice(prepared, network.batch_size)):
        pixels = [one for one in group if not isinstance(one, str)]
        chances = iter(network.predict(np.stack(pixels)) if pixels else ())
        for one in group:
            if isinstance(one, str):
                print(json.dumps({"error": one}), flush=True)
                continue
            if len(own := next(chances)) != len(labels):
                raise TagloomError(
                    f"lists {len(labels)} tags, and its model gives {len(own)}", "Use its own list.", files.listing
                )
            found = sorted(np.flatnonzero(own > thresholds), key=lambda number: -own[number])
            print(
                json.dumps({"tags": {labels[number].tag: round(float(own[number]), 3) for number in found}}), flush=True
            )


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


def _timm_network(weights: Path) -> Network:
    import timm

    config = read_json(path := weights.with_name("config.json"))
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

    return Network(side, _BATCH, hardware.describe(), predict)


def _onnx_network(weights: Path) -> Network:
    import onnxruntime

    available = onnxruntime.get_available_providers()
    providers = [
        name for name in ("CUDAExecutionProvider", "DmlExecutionProvider", "CPUExecutionProvider") if name in available
    ]
    try:
        session = onnxruntime.InferenceSession(str(weights), providers=providers)
        (given,) = session.get_inputs()
        batch, side, _, _ = given.shape
    except Exception as error:  # its errors have no common class
        raise TagloomError(f"not a WD tagger ({str(error)[:80]})", "Download it again.", weights) from None

    def predict(pixels: np.ndarray) -> np.ndarray:
        return session.run(None, {given.name: pixels[..., ::-1].astype(np.float32)})[0]

    device = session.get_providers()[0].removesuffix("ExecutionProvider")
    return Network(side, 1 if isinstance(batch, int) else _BATCH, device, predict)
