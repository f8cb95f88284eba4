"""Drawing pictures with the weights as they are, always from the same noise."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...captions.caption import parse_caption
from ...dataset.caption_set import CaptionSet
from ...families.model import Conditioning
from ...randomness import generator
from ..data.batches import tokenize
from ..objectives import Predict
from ..predictor import Predictor

_DECODING_BYTES = 10_000  # for each pixel, at the VAE's peak in fp32


def starting_noise(predictor: Predictor, seed: int, number: int) -> Tensor:
    side = predictor.settings.resolution // predictor.model.latent_step
    shape = (1, predictor.model.latent_channels, side, side)
    return torch.from_numpy(generator(seed, "sample", number).standard_normal(shape, np.float32))


def draw_samples(
    predictor: Predictor, prompts: list[str], like: CaptionSet, stopping: Callable[[], bool] = bool
) -> Iterator[Image.Image]:
    """One for each prompt, or none once `stopping`. The seed and the token limit are those of `like`."""
    settings = predictor.settings
    latents = []
    texts = like.of_prompts(map(parse_caption, [settings.sample_negative or "", *prompts]))
    with predictor.evaluating():
        text = predictor.encode(tokenize(predictor.model, texts, texts.once())[0])
        for number in range(len(prompts)):
            predict = _guided(predictor, {name: tensor[[0, number + 1]] for name, tensor in text.items()})
            noise = starting_noise(predictor, like.recipe.seed, number).to(predictor.hardware.device)
            for denoised in predictor.objective.denoise(predict, noise, settings.sample_steps):  # noqa: B007
                if stopping():
                    return
            latents.append(denoised)
    autoencoder = predictor.model.load_autoencoder(predictor.hardware.device)
    free = predictor.hardware.free_bytes()
    tile = settings.resolution if free is None else max(256, math.isqrt(free // _DECODING_BYTES) // 128 * 128)
    for one in latents:
        with torch.no_grad():
            pixels = autoencoder.decode(one, tile)[0].nan_to_num().add(1).mul(127.5).round().clamp(0, 255)
        yield Image.fromarray(pixels.permute(1, 2, 0).to("cpu", torch.uint8).numpy())


def _guided(predictor: Predictor, text: Conditioning) -> Predict:
    """With classifier-free guidance (Ho and Salimans, 2022). `text` holds the negative prompt, then the prompt."""
    side = predictor.settings.resolution
    scale = predictor.settings.sample_cfg
    if not predictor.model.takes_cfg:
        text = {name: tensor[1:] for name, tensor in text.items()}
    if "guidance" in text:
        text = text | {"guidance": text["guidance"] * scale}
    count = len(text["states"])
    geometry = torch.tensor([[side, side, 0, 0, side, side]] * count, device=predictor.hardware.device).float()

    def predict(latents: Tensor, time: Tensor) -> Tensor:
        predicted = predictor.predict(latents.repeat(count, 1, 1, 1), time.repeat(count), text, geometry)
        return predicted[:1].lerp(predicted[-1:], scale)

    return predict
