"""Drawing pictures with the weights as they are, always from the same noise."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...captions.caption import parse_caption
from ...dataset.caption_set import CaptionSet
from ...families.model import Conditioning
from ...families.table import family_of
from ...randomness import generator
from ...settings.prompts import SamplePrompt
from ..conditions import DrawnImage, conditions_of
from ..data.batches import tokenize
from ..data.text import encode_groups
from ..objectives import Predict
from ..predictor import Predictor

_DECODING_BYTES = 10_000  # for each pixel, at the VAE's peak in fp32


def starting_noise(predictor: Predictor, seed: int, number: int, prompt: SamplePrompt | None = None) -> Tensor:
    """A prompt's own seed gives the noise that it gives in ComfyUI."""
    prompt = prompt or SamplePrompt("")
    model = predictor.model
    step = family_of(model.checkpoint).side_step
    width, height = predictor.settings.only_size or [predictor.settings.resolution] * 2
    sides = (side // step * step // model.latent_step for side in (prompt.height or height, prompt.width or width))
    shape = (1, model.latent_channels, *sides)
    if prompt.seed is not None:
        return torch.randn(shape, generator=torch.Generator().manual_seed(prompt.seed))
    return torch.from_numpy(generator(seed, "sample", number).standard_normal(shape, np.float32))


def draw_samples(
    predictor: Predictor, prompts: Sequence[SamplePrompt], like: CaptionSet, stopping: Callable[[], bool] = bool
) -> Iterator[Image.Image]:
    """One for each prompt, or none once `stopping`. The seed and the token limit are those of `like`."""
    model = predictor.model
    device = predictor.hardware.device
    settings = predictor.settings
    latents = []
    usual = settings.sample_negative or ""
    pairs = [(usual if prompt.negative is None else prompt.negative, prompt.text) for prompt in prompts]
    distinct = list(dict.fromkeys(chain(*pairs)))
    texts = like.of_prompts(map(parse_caption, distinct))
    with predictor.evaluating():
        tokens, _ = tokenize(model, texts, texts.once())
        (text,) = encode_groups(predictor, [tokens], at_once=len(tokens))
        for number, (prompt, pair) in enumerate(zip(prompts, pairs, strict=True)):
            rows = [distinct.index(one) for one in pair]
            noise = starting_noise(predictor, like.recipe.seed, number, prompt).to(device)
            height, width = (side * model.latent_step for side in noise.shape[2:])
            blank = DrawnImage.blank(model, height, width)
            conditioning = {name: tensor[rows] for name, tensor in text.items()} | conditions_of([blank] * 2, settings)
            on_device = {name: tensor.to(device) for name, tensor in conditioning.items()}
            predict = _guided(predictor, on_device, prompt.cfg or settings.sample_cfg)
            for denoised in predictor.objective.denoise(predict, noise, prompt.steps or settings.sample_steps):  # noqa: B007
                if stopping():
                    return
            latents.append(denoised)
    autoencoder = model.load_autoencoder(device)
    free = predictor.hardware.free_bytes()
    for one in latents:
        tile = max(one.shape[2:]) * model.latent_step
        if free is not None:
            tile = max(256, math.isqrt(free // _DECODING_BYTES) // 128 * 128)
        with torch.no_grad():
            pixels = autoencoder.decode(one, tile)[0].nan_to_num().add(1).mul(127.5).round().clamp(0, 255)
        yield Image.fromarray(pixels.permute(1, 2, 0).to("cpu", torch.uint8).numpy())


def _guided(predictor: Predictor, conditioning: Conditioning, scale: float) -> Predict:
    """With classifier-free guidance (Ho and Salimans, 2022). The negative prompt comes first."""
    if not predictor.model.takes_cfg:
        conditioning = {name: tensor[1:] for name, tensor in conditioning.items()}
    if "guidance" in conditioning:
        conditioning = conditioning | {"guidance": conditioning["guidance"] * scale}
    count = len(conditioning["states"])

    def predict(latents: Tensor, time: Tensor) -> Tensor:
        predicted = predictor.predict(latents.repeat(count, 1, 1, 1), time.repeat(count), conditioning)
        return predicted[:1].lerp(predicted[-1:], scale)

    return predict
