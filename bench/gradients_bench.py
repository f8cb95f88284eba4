"""kohya's loss and gradients on one batch, against Tagloom's from the same recipe, weights, noise and captions."""

import json
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import torch
from race import Race
from safetensors import safe_open
from safetensors.torch import load_file

from tagloom.engine.captions.caption import parse_caption
from tagloom.engine.dataset.caption_set import CaptionSet
from tagloom.engine.importers.reading import read_recipe
from tagloom.engine.runs.setup import plan_job
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.data.batches import steps, tokenize
from tagloom.engine.training.starting import load

_RESOLUTION = 128
_SHARED = {
    "resolution": str(_RESOLUTION),
    "train_batch_size": 2,
    "max_train_steps": 1,
    "max_data_loader_n_workers": 0,
    "caption_extension": ".txt",
    "mixed_precision": "no",
    "sdpa": True,
    "seed": 1,
    "network_module": "networks.lora",
    "network_dim": 8,
    "network_alpha": 2,
}
_LOCON = {"network_args": ["conv_dim=4", "conv_alpha=1"], "clip_skip": 2}
_LOKR = {
    "network_module": "lycoris.kohya",
    "network_args": ["algo=lokr", "factor=8", "preset=attn-mlp"],
    "loss_type": "huber",
    "min_snr_gamma": 5,
    "debiased_estimation_loss": True,
    "ip_noise_gamma": 0.1,
}
_CASES = {
    "sd15": ("sd15", {}),
    "sd15-locon": ("sd15", _LOCON | {"v_parameterization": True, "zero_terminal_snr": True}),
    "sd15-min-snr": ("sd15", {"v_parameterization": True, "min_snr_gamma": 5}),
    "sd15-lokr": ("sd15", _LOKR),
    "sdxl": ("sdxl", {}),
}


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    if not options.kohya:
        sys.exit("Name a checkout of kohya's sd-scripts with --kohya.")
    for name in options.cases.split(",") if options.cases else _CASES:
        family, keys = _CASES[name]
        paths = Race(scratch, options, family, _RESOLUTION, 1).kohya_paths()
        values = _SHARED | keys | {key: str(path) for key, path in paths.items()}
        recipe = scratch / f"{name}.toml"
        recipe.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()), "utf-8")
        record = scratch / f"{name}-record.safetensors"
        recorder = Path(__file__).with_name("kohya_recorder.py")
        python = options.kohya_python or sys.executable
        subprocess.run([python, recorder, options.kohya, family, recipe, record], stdout=sys.stderr, check=True)
        yield f"{name}, against kohya", "loss", *_compare(recipe, record)


def _compare(recipe: Path, record: Path) -> tuple[float, float, dict[str, float]]:
    theirs = load_file(record)
    with safe_open(record, "pt") as file:
        texts = json.loads(file.metadata()["captions"])
    values = read_recipe(recipe).values() | {"device": "cpu", "precision": "fp32"}
    job = plan_job(CaptionSet.from_settings(values), TrainSettings.pick(values))
    trainer, cache, *_ = load(job, None, Mock())
    weights = trainer.adapter.parameters
    for name, weight in weights.items():
        weight.data.copy_(theirs[f"weight.{name}"].view_as(weight))
    captions = job.captions.of_prompts(map(parse_caption, texts))
    (own,) = next(steps(job, cache, 0, trainer.predictor, encode=False)).batches
    batch = replace(
        own,
        latents=theirs["latents"],
        noise=theirs["noise"],
        timestep_quantiles=(theirs["timesteps"] + 0.5) / 1000,
        tokens=tokenize(trainer.predictor.model, captions, captions.once())[0],
        conditions=own.conditions | {"perturbation": theirs["added"] - theirs["noise"]},
    )
    loss = trainer.run_pass(batch)
    learning = {key.removeprefix("gradient.") for key, one in theirs.items() if "gradient." in key and one.any()}
    errors = {"tensors_we_lack": len(learning - weights.keys())}
    for part, prefix in (("unet", "lora_unet"), ("text", "lora_te")):
        names = [name for name in weights if name.startswith(prefix)]
        ours = torch.cat([weights[name].grad.flatten() for name in names])
        expected = torch.cat([theirs[f"gradient.{name}"].flatten() for name in names])
        errors[f"{part}_gradient_error"] = ((ours - expected).norm() / expected.norm()).item()
    return loss.item(), theirs["loss"].item(), errors
