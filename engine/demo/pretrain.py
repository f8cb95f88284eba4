"""Makes the demo model's weights from nothing, in twenty minutes on one core: python -m tagloom.engine.demo.pretrain"""

import random
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDPMScheduler
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from ..captions.limit import NO_TOKEN
from ..captions.tokenizer import clip_tokenizer
from ..families.sd.model import StableDiffusion
from ..families.table import DEFAULT_FAMILY
from ..model_files.finder import find_checkpoint
from ..settings import TrainSettings
from ..settings.tokenizers import CHUNK_TOKENS
from .model import WEIGHTS, shapes_configs
from .shapes import COLOURS, GROUNDS, RADII, SHAPES, Scene

_VAE_STEPS = 5000
_STEPS = 8000
_SCENES = 4000
_FILLERS = ["simple", "flat colour", "no humans", "centered", "icon", "square picture", "minimal", "clip art"]
_CPU = torch.device("cpu")


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        DEFAULT_FAMILY.write_blank_model(Path(folder), shapes_configs())
        model = StableDiffusion(find_checkpoint(folder), TrainSettings())
        model.load_denoiser(_CPU, torch.float32)
        model.load_text_encoders(_CPU, torch.float32)
        vae = model.load_autoencoder(_CPU).network
    _train_vae(vae)
    _train_denoiser(model, vae)
    networks = {"unet": model.denoiser, "vae": vae, **model.text_encoders}
    tensors = {f"{part}/{name}": t for part, network in networks.items() for name, t in network.state_dict().items()}
    save_file({name: tensor.half().contiguous() for name, tensor in tensors.items()}, WEIGHTS)


def _train_vae(vae: Any) -> None:
    """On any colour and on crosses too, so that it can draw what the denoiser is taught later."""

    def loss() -> Tensor:
        colours = [*COLOURS, *(f"#{random.getrandbits(24):06x}" for _ in COLOURS)]
        pixels = _pixels(_scene([*SHAPES, "cross"], colours) for _ in range(8))
        encoded = vae.encode(pixels).latent_dist
        latents = encoded.mean * vae.config.scaling_factor
        decoded = vae.decode((latents + 0.05 * torch.randn_like(latents)) / vae.config.scaling_factor).sample
        # Latents that look like a thumbnail are learnt quickly, and keep their scale.
        thumbnail = functional.pad(functional.avg_pool2d(pixels, 8), (0, 0, 0, 0, 0, 1))
        guide = ((latents - thumbnail).square().mean((0, 2, 3)) * torch.tensor([1, 1, 1, 0.01])).mean()
        reconstruction = functional.smooth_l1_loss(decoded, pixels, beta=0.1)
        spread = (encoded.logvar + 4).square().mean()
        return reconstruction + 2 * guide + 0.001 * spread

    with torch.no_grad():  # start at the scale that the latents will have
        vae.quant_conv.weight /= vae.config.scaling_factor
        vae.post_quant_conv.weight *= vae.config.scaling_factor
    _fit(vae.to(memory_format=torch.channels_last).requires_grad_().parameters(), loss, _VAE_STEPS, 2e-3)


def _train_denoiser(model: StableDiffusion, vae: Any) -> None:
    scenes = [_scene(list(SHAPES), list(COLOURS)) for _ in range(_SCENES)]
    scheduler = DDPMScheduler(**model.schedule)
    with torch.no_grad():
        encoded = [vae.encode(_pixels(scenes[start : start + 20])).latent_dist.mean for start in range(0, _SCENES, 20)]
    latents = torch.cat(encoded) * vae.config.scaling_factor

    def loss() -> Tensor:
        rows = random.sample(range(_SCENES), 16)
        # Most of what the text decides is decided under heavy noise.
        clean = latents[rows]
        time = (torch.rand(len(rows)) ** 0.7 * 1000).long()
        noise = torch.randn_like(clean)
        text = model.encode_text(torch.stack([_tokens(scenes[row]) for row in rows]))
        prediction = model.predict(scheduler.add_noise(clean, noise, time), time, text)
        return functional.mse_loss(prediction, scheduler.get_velocity(clean, noise, time))

    networks = nn.ModuleList([model.denoiser, *model.text_encoders.values()]).requires_grad_()
    for name, parameter in networks.named_parameters():
        if "token_embedding" in name:  # left random, so that an unknown word is as usable as a known one
            nn.init.normal_(parameter.requires_grad_(False), std=0.2)
    _fit((parameter for parameter in networks.parameters() if parameter.requires_grad), loss, _STEPS, 1.5e-3)


def _scene(shapes: list[str], colours: list[str]) -> Scene:
    return Scene(*map(random.choice, (shapes, colours, list(RADII), GROUNDS)))


def _pixels(scenes: Iterable[Scene]) -> Tensor:
    images = [scene.draw(shift=(random.uniform(-0.05, 0.05), random.uniform(-0.05, 0.05))) for scene in scenes]
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2) / 127.5 - 1


def _tokens(scene: Scene) -> Tensor:
    """Tags in any order, some left out and some that mean nothing. One caption in ten is empty."""
    tags = [tag for tag in scene.tags if random.random() > 0.1] + random.sample(_FILLERS, random.randrange(3))
    text = ""
    if random.random() > 0.1:
        text = ", ".join([f"a {scene.shape}", *random.sample(tags, len(tags))])
    ids = clip_tokenizer().encode(text).ids
    return torch.tensor([ids + [NO_TOKEN] * (CHUNK_TOKENS - len(ids))])


def _fit(parameters: Iterable[nn.Parameter], loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    trained = list(parameters)
    optimizer = torch.optim.AdamW(trained, weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.05)
    for _ in (bar := trange(steps, mininterval=20)):
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=value.item(), refresh=False)


if __name__ == "__main__":
    main()
