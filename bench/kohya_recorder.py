"""Runs in kohya's Python, and records its first batch: `python kohya_recorder.py CHECKOUT FAMILY CONFIG OUT`."""

import json
import os
import sys
from importlib import import_module
from typing import Any

import torch
from safetensors.torch import save_file

CHECKOUT, FAMILY, CONFIG, OUT = sys.argv[1:]
sys.path[0] = CHECKOUT
sys.argv[1:] = ["--config_file", CONFIG]
train_util = import_module("library.train_util")
script = import_module("sdxl_train_network" if FAMILY == "sdxl" else "train_network")
Trainer: Any = script.SdxlNetworkTrainer if FAMILY == "sdxl" else script.NetworkTrainer
plain_noising = train_util.get_noise_noisy_latents_and_timesteps
recorded = {}


def noising(options: Any, scheduler: Any, latents: torch.Tensor) -> Any:
    add_noise = scheduler.add_noise

    def adding(clean: torch.Tensor, added: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        recorded["added"] = added
        return add_noise(clean, added, timesteps)

    scheduler.add_noise = adding
    noise, noisy, timesteps = plain_noising(options, scheduler, latents)
    recorded.update(latents=latents, noise=noise, timesteps=timesteps)
    return noise, noisy, timesteps


class Recording(Trainer):
    def process_batch(self, batch: Any, encoders: Any, unet: Any, network: Any, *more: Any, **named: Any) -> None:
        if FAMILY == "sdxl":  # as the hosts read it from a single file
            projection = encoders[1].text_projection.weight
            projection.data = projection.data.T.contiguous()
        for name, weight in network.named_parameters():
            # Zeros would hide the other factor's gradient. They stay in layers that only LyCORIS adapts.
            if not weight.any() and "time_embedding" not in name:
                weight.data.normal_(0, 0.01)
        loss = super().process_batch(batch, encoders, unet, network, *more, **named)
        loss.backward()
        recorded["loss"] = loss
        for name, weight in network.named_parameters():
            recorded[f"weight.{name}"] = weight
            if weight.grad is not None:
                recorded[f"gradient.{name}"] = weight.grad
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in recorded.items()}
        save_file(tensors, OUT, {"captions": json.dumps(batch["captions"])})
        os._exit(0)


train_util.get_noise_noisy_latents_and_timesteps = noising
parser = script.setup_parser()
Recording().train(train_util.read_config_from_file(parser.parse_args(), parser))
