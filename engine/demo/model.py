"""The demo model: SD 1.5's architecture at a five-hundredth of its size. pretrain.py makes its weights."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ..models.checkpoint import Config, weight_files
from ..models.family import family_class
from ..models.flow import blank as flow
from ..models.sd.blank import blank_configs, write_blank_model
from ..models.sd.keys import current_name
from ..models.sd.variants import SCHEDULE, unet_config, vae_config
from .dataset import FLOW_FAMILIES

WEIGHTS = Path(__file__).with_name("shapes.safetensors")
PARTS = ("unet", "vae", "text_encoder")


def shapes_configs() -> dict[str, Config]:
    return blank_configs("sd15", tiny=True) | {
        "unet": unet_config("sd15", (64, 64), 1, (1, 0), 32) | {"sample_size": 8},
        "vae": vae_config("sd15", (16, 16, 32, 32), 1),
        # Without zero terminal SNR, the noise would decide a picture's brightness, and not the prompt.
        "scheduler": SCHEDULE | {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
    }


def write_model(folder: str | Path, family: str) -> None:
    """A diffusers folder. The sd15 one draws shapes; the others have random weights."""
    folder = Path(folder)
    if family in FLOW_FAMILIES:
        family_class(family)  # says so if the libraries are too old
        flow.write_blank_model(folder, family, flow.blank_configs(family, tiny=True))
        return
    if family != "sd15":
        write_blank_model(folder, family, blank_configs(family, tiny=True))
        return
    write_blank_model(folder, family, shapes_configs())
    learnt = load_file(WEIGHTS)
    for part in PARTS:
        (file,) = weight_files(folder / part)
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}  # Windows locks a mapped file
        for name in tensors:
            if tensors[name].is_floating_point():
                tensors[name] = learnt[f"{part}/{current_name(part, name)}"].to(torch.float32)
        save_file(tensors, file, {"format": "pt"})
