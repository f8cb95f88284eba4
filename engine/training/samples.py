"""Drawing pictures with the weights as they are, always from the same noise."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..captions.caption import parse_caption
from ..dataset.caption_set import CaptionSet
from ..randomness import generator
from ..settings import TrainSettings
from .batches import caption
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
        text = trainer.encode(caption(texts, texts.once()).tokens)
        for number in range(len(prompts)):
            pair = {name: tensor[[0, number + 1]] for name, tensor in text.items()}
            for denoised in _denoise(trainer, settings, starting_noise(trainer, like.recipe.seed, number), pair):  # noqa: B007
                if stopping():
                    return
            latents.append(denoised)
    autoencoder, free = trainer.model.load_autoencoder(trainer.hardware.device), trainer.hardware.free_bytes()
    tile = settings.resolution if free is None else max(256, math.isqrt(free // _DECODING_BYTES) // 128 * 128)
    for one in latents:
        with torch.no_grad():
            pixels = autoencoder.decode(one, tile)[0].nan_to_num().add(1).mul(127.5).round().clamp(0, 255)
        yield Image.fromarray(pixels.permute(1, 2, 0).to("cpu", torch.uint8).numpy())


def _denoise(trainer: Trainer, settings: TrainSettings, noise: Tensor, text: dict[str, Tensor]) -> Iterator[Tensor]:
    """With classifier-free guidance (Ho and Salimans, 2022). `text` holds the negative prompt, then the prompt."""
    device, side, sampler = trainer.hardware.device, settings.resolution, trainer.objective.sampler()
    sampler.set_timesteps(settings.sample_steps)
    latents, geometry = noise.to(device), torch.tensor([[side, side, 0, 0, side, side]] * 2, device=device).float()
    for time in sampler.timesteps:
        negative, positive = trainer.predict(latents.repeat(2, 1, 1, 1), time.to(device).repeat(2), text, geometry)
        latents = sampler.step(negative.lerp(positive, settings.sample_cfg)[None], time, latents).prev_sample
        yield latents
