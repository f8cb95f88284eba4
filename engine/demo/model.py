"""The demo model: SD 1.5's architecture at a five-hundredth of its size. pretrain.py makes its weights."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ..families.checkpoint import Config
from ..families.parts.vae import vae_config
from ..families.sd.keys import current_name
from ..families.sd.variants import SCHEDULE, VARIANTS, unet_config
from ..families.table import DEFAULT_FAMILY, FAMILIES
from ..jobs.serving import JobContext
from ..weights.listing import weight_files

WEIGHTS = Path(__file__).with_name("shapes.safetensors")
PARTS = ("unet", "vae", "text_encoder")


def shapes_configs() -> dict[str, Config]:
    return DEFAULT_FAMILY.blank_configs(tiny=True) | {
        "unet": unet_config(DEFAULT_FAMILY.name, (64, 64), 1, (1, 0), 32) | {"sample_size": 8},
        "vae": vae_config(VARIANTS[DEFAULT_FAMILY.name].latent_scale, (16, 16, 32, 32), 1),
        # Without zero terminal SNR, the noise would decide a picture's brightness, and not the prompt.
        "scheduler": SCHEDULE | {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
    }


def write_model_as_job(_: JobContext, folder: str) -> None:
    write_model(folder)


def write_model(folder: str | Path, name: str = DEFAULT_FAMILY.name) -> None:
    """A diffusers folder. The default family's draws shapes; the others have random weights."""
    folder = Path(folder)
    family = FAMILIES[name]
    if family is not DEFAULT_FAMILY:
        family.write_blank_model(folder, family.blank_configs(tiny=True))
        return
    family.write_blank_model(folder, shapes_configs())
    learnt = load_file(WEIGHTS)
    for part in PARTS:
        (file,) = weight_files(folder / part)
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}  # Windows locks a mapped file
        for name in tensors:
            if tensors[name].is_floating_point():
                tensors[name] = learnt[f"{part}/{current_name(part, name)}"].to(torch.float32)
        save_file(tensors, file, {"format": "pt"})
