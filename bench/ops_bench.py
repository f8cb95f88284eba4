"""Operators in one forward and backward pass of a LoRA. At small batches, launching them is what takes the time."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from counting import meta_trainer, one_attention_kernel
from diffusers import UNet2DConditionModel
from plain_loop import adapt
from race import FAMILIES, RANK
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tagloom.engine.models.sd.blank import blank_configs
from tagloom.engine.training.batch import Batch

_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class _Count(TorchDispatchMode):
    """Of the operators that do work on a device: views and allocations launch nothing."""

    operators = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        self.operators += not (operator.is_view or name in _FREE)
        return operator(*args, **kwargs or {})  # one that read a value back would raise: meta tensors have none


class _Autocast(TorchFunctionMode):
    """CUDA's rules for the functions that a UNet calls. torch's own autocast ignores meta tensors."""

    types = dict.fromkeys((functional.linear, torch.conv2d), torch.bfloat16)
    types |= dict.fromkeys((functional.group_norm, functional.layer_norm), torch.float32)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cast(value: Any) -> Any:
            return value.to(self.types[function]) if function in self.types and torch.is_tensor(value) else value

        return function(*map(cast, args), **{name: cast(value) for name, value in (kwargs or {}).items()})


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    for family, (title, resolution) in FAMILIES.items():
        trainer, like = meta_trainer(family, resolution, options.tiny, rank=RANK)
        trainer.updater.replayable = False  # so that the pass leaves out the update
        with torch.device("meta"):
            unet = UNet2DConditionModel.from_config(blank_configs(family, options.tiny)["unet"]).bfloat16()
            adapt(unet, RANK)
        for images in (1, 4):
            batch = like.stand_in((images, resolution // 8, resolution // 8)).to(trainer.hardware.device)
            counts = _count(trainer.run_pass, batch), _count(lambda batch, unet=unet: _plain_pass(unet, batch), batch)
            unet.zero_grad()
            yield f"{title} LoRA, {resolution} px, batch {images}, against diffusers + peft", "operators", *counts


def _count(run: Callable[[Batch], object], batch: Batch) -> int:
    with one_attention_kernel(), _Count() as count:
        run(batch)
    return count.operators


def _plain_pass(unet: Any, batch: Batch) -> None:
    added = {"text_embeds": batch.text["pooled"], "time_ids": batch.geometry} if "pooled" in batch.text else None
    with _Autocast():
        prediction = unet(batch.latents, batch.levels, batch.text["states"], added_cond_kwargs=added).sample
    functional.mse_loss(prediction.float(), batch.noise).backward()
