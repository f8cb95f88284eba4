"""Stable Diffusion models with random weights, for the demo, the tests and the benchmarks."""

import json
from pathlib import Path

import diffusers
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from ..checkpoint import Config
from ..parts.clip import clip_config
from ..parts.tokenizer_files import write_clip_tokenizer
from ..parts.vae import vae_config
from .variants import SCHEDULE, VARIANTS, unet_config

_SIZES = 6 * 256  # SDXL's embedding of six image sizes
# UNet widths, ResNets per level and transformer depths; then each text encoder's width and layers.
_REAL = {
    "sd15": ((320, 640, 1280, 1280), 2, (1, 1, 1, 0), [(768, 12)]),
    "sd2": ((320, 640, 1280, 1280), 2, (1, 1, 1, 0), [(1024, 23)]),
    "sdxl": ((320, 640, 1280), 2, (0, 2, 10), [(768, 12), (1280, 32)]),
}
_TINY = {
    "sd15": ((32, 64), 1, (1, 0), [(32, 3)]),
    "sd2": ((32, 64), 1, (1, 0), [(32, 3)]),
    "sdxl": ((32, 64), 1, (0, 2), [(32, 3), (32, 3)]),
}


def blank_configs(family: str, tiny: bool) -> dict[str, Config]:
    widths, resnets, depths, clips = (_TINY if tiny else _REAL)[family]
    variant = VARIANTS[family]
    context = sum(width for width, _ in clips)
    added = clips[-1][0] + _SIZES if family == "sdxl" else 0
    size = {"sample_size": 8 if tiny else variant.resolution // 8}
    if tiny:
        vae = vae_config(variant.latent_scale, (32,) * 4, 1)
    else:
        vae = vae_config(variant.latent_scale, (128, 256, 512, 512), 2)
    configs = {
        "unet": unet_config(family, widths, resnets, depths, context, added) | size,
        "vae": vae,
        "scheduler": SCHEDULE | {"prediction_type": "v_prediction" if family == "sd2" else "epsilon"},
    }
    for encoder, (width, layers) in zip(variant.encoders, clips, strict=True):
        configs[encoder.part] = clip_config(encoder, width, layers, 4 * width)
    return configs


def trial_configs(tiny: bool) -> dict[str, Config]:
    """A slice of a UNet for timing a card: at 512 px, its transformer blocks do the work of SDXL's at 1024."""
    configs = blank_configs("sd15", tiny=True)
    if not tiny:
        configs["unet"] = unet_config("sd2", (320, 1280), 1, (0, 4), context=32)
    return configs


def write_blank_model(folder: Path, family: str, configs: dict[str, Config], dtype: torch.dtype | None = None) -> None:
    """A diffusers folder that diffusers' own pipelines load."""
    dtype = dtype or torch.float32
    index: Config = {
        "_class_name": "StableDiffusionXLPipeline" if family == "sdxl" else "StableDiffusionPipeline",
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", "DDIMScheduler"],
    }
    if family != "sdxl":
        index |= {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
    DDIMScheduler(**configs["scheduler"], clip_sample=False, steps_offset=1).save_pretrained(folder / "scheduler")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for part, kind in (("unet", UNet2DConditionModel), ("vae", AutoencoderKL)):
            torch.nn.Module.to(kind(**configs[part]), dtype).save_pretrained(folder / part)
            index[part] = ["diffusers", kind.__name__]
        for encoder in VARIANTS[family].encoders:
            clip = CLIPTextModelWithProjection if encoder.pooled else CLIPTextModel
            network = clip(CLIPTextConfig(**configs[encoder.part])).to(dtype)
            network.save_pretrained(folder / encoder.part, safe_serialization=True)
            tokenizer = encoder.part.replace("text_encoder", "tokenizer")
            write_clip_tokenizer(folder / tokenizer, "!" if encoder.open_clip else "<|endoftext|>")
            index |= {encoder.part: ["transformers", clip.__name__], tokenizer: ["transformers", "CLIPTokenizer"]}
    (folder / "model_index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
