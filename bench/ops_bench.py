"""Operators in one forward and backward pass of a LoRA. At small batches, launching them is what takes the time."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from counting import blank_checkpoint, count_work, meta_pass
from diffusers import UNet2DConditionModel
from plain_loop import adapt
from race import FAMILIES, RANK
from torch.nn import functional

from tagloom.engine.training.batch import Batch
from tagloom.engine.training.machine.meta import META, MetaAutocast
from tagloom.engine.training.placement.footprint import Workload, meta_batch, meta_predictor


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    for family in ("sd15", "sdxl"):
        title, resolution = FAMILIES[family]
        checkpoint, settings = blank_checkpoint(family, resolution, options.tiny, rank=RANK)
        predictor = meta_predictor(checkpoint, settings, "bf16")
        with META:
            unet = UNet2DConditionModel.from_config(checkpoint.configs["unet"]).bfloat16()
            adapt(unet, RANK)
        for images in (1, 4):
            batch = meta_batch(predictor, Workload(resolution, resolution), images)
            ours = count_work(partial(meta_pass, predictor, batch)).operators
            theirs = count_work(partial(_plain_pass, unet, batch)).operators
            unet.zero_grad()
            yield f"{title} LoRA, {resolution} px, batch {images}, against diffusers + peft", "operators", ours, theirs


def _plain_pass(unet: Any, batch: Batch) -> None:
    added = None
    if "pooled" in batch.text:
        added = {"text_embeds": batch.text["pooled"], "time_ids": batch.conditions["geometry"]}
    with MetaAutocast(torch.bfloat16):
        prediction = unet(batch.latents, batch.timestep_quantiles, batch.text["states"], added_cond_kwargs=added).sample
    functional.mse_loss(prediction.float(), batch.noise).backward()
