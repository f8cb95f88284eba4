"""Drawing pictures with the weights as they are, always from the same noise."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..captions.caption import parse_caption
from ..dataset.caption_set import CaptionSet
from ..models.family import Conditioning
from ..randomness import generator
from .batches import tokenize
from .objectives import Predict
from .step import Trainer

_DECODING_BYTES = 10_000  # for each pixel, at the VAE's peak in fp32


def starting_noise(trainer: Trainer, seed: int, number: int) -> Tensor:
    side = trainer.settings.resolution // trainer.model.latent_step
    shape = (1, trainer.model.latent_channels, side, side)
    return torch.from_numpy(generator(seed, "sample", number).standard_normal(shape, np.float32))


def draw_samples(
    trainer: Trainer, prompts: list[str], like: CaptionSet, stopping: Callable[[], bool] = bool
) -> Iterator[Image.Image]:
    """One for each prompt, or none once `stopping`. The seed and the token limit are those of `like`."""
    settings, latents = trainer.settings, []
    texts = like.of_prompts(map(parse_caption, [settings.sample_negative or "", *prompts]))
    with trainer.evaluating():
        text = trainer.encode(tokenize(trainer.model, texts, texts.once())[0])
        for number in range(len(prompts)):
            predict = _guided(trainer, {name: tensor[[0, number + 1]] for name, tensor in text.items()})
            noise = starting_noise(trainer, like.recipe.seed, number).to(trainer.hardware.device)
            for denoised in trainer.objective.denoise(predict, noise, settings.sample_steps):  # noqa: B007
                if stopping():
                    return
            latents.append(denoised)
    autoencoder, free = trainer.model.load_autoencoder(trainer.hardware.device), trainer.hardware.free_bytes()
    tile = settings.resolution if free is None else max(256, math.isqrt(free // _DECODING_BYTES) // 128 * 128)
    for one in latents:
        with torch.no_grad():
            pixels = autoencoder.decode(one, tile)[0].nan_to_num().add(1).mul(127.5).round().clamp(0, 255)
        yield Image.fromarray(pixels.permute(1, 2, 0).to("cpu", torch.uint8).numpy())


def _guided(trainer: Trainer, text: Conditioning) -> Predict:
    """With classifier-free guidance (Ho and Salimans, 2022). `text` holds the negative prompt, then the prompt."""
    side, scale = trainer.settings.resolution, trainer.settings.sample_cfg
    if not trainer.model.takes_cfg:
        text = {name: tensor[1:] for name, tensor in text.items()}
    if "guidance" in text:
        text = text | {"guidance": text["guidance"] * scale}
    count = len(text["states"])
    geometry = torch.tensor([[side, side, 0, 0, side, side]] * count, device=trainer.hardware.device).float()

    def predict(latents: Tensor, time: Tensor) -> Tensor:
        predicted = trainer.predict(latents.repeat(count, 1, 1, 1), time.repeat(count), text, geometry)
        return predicted[:1].lerp(predicted[-1:], scale)

    return predict
