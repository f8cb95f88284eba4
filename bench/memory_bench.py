"""What a LoRA at 1024 px needs on each card, as the product plans it and by the rules of torch's allocator."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from allocator_trial import least_vram
from counting import blank_checkpoint, count_work, meta_pass
from torch._dynamo.backends.debugging import aot_eager_decomp_partition

from tagloom.engine.families.checkpoint import Checkpoint
from tagloom.engine.settings import TrainSettings
from tagloom.engine.training.machine.meta import META, fused_kernels
from tagloom.engine.training.placement.activations import Activations, count_activations
from tagloom.engine.training.placement.blocks import Blocks
from tagloom.engine.training.placement.footprint import Footprint, Workload, count_footprint, meta_batch, meta_predictor
from tagloom.engine.training.placement.placement import Placement
from tagloom.engine.training.placement.planner import OTHERS, fit_to_card

_GIB = 2**30
_FAMILIES = ("sdxl", "anima", "flux", "z_image", "flux2", "krea2")
_CARDS = (8, 12, 16, 24)
_IMAGE = Workload(1024, 1024)
_LORA = {"preset": "character", "train_text_encoder": False}
_CASES = {
    **{family: (family, "LoRA", _LORA, _CARDS) for family in _FAMILIES},
    "sdxl-text": ("sdxl", "LoRA with its text encoders", {"preset": "character"}, _CARDS),
    **{f"{name}-full": (name, "full fine-tune", {"preset": "full"}, (24,)) for name in ("sdxl", "flux2", "z_image")},
}


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    for name in options.cases.split(",") if options.cases else _CASES:
        family, title, values, cards = _CASES[name]
        checkpoint, settings = blank_checkpoint(family, 1024, options.tiny, **values)
        footprint = count_footprint(checkpoint, settings, _IMAGE, "bf16")
        for card in cards:
            plan = fit_to_card(footprint, settings, card * _GIB - OTHERS)
            needed = plan.needed_bytes
            if not options.played or card == options.played:
                needed = least_vram(checkpoint, settings, plan)
            yield _row(f"{family} {title}", plan, needed, card)
        if name in _FAMILIES:
            yield _work(checkpoint, footprint, settings)


def _row(title: str, plan: Placement, needed: int, card: int) -> tuple[object, ...]:
    more = {
        "spare_MB": (plan.free_bytes - needed) / 1e6,
        "estimated_GiB": (OTHERS + plan.needed_bytes) / _GIB,
        "checkpointed_blocks": len(plan.checkpointed),
        "swapped_blocks": len(plan.swapped),
        "blocks": plan.blocks,
        "eight_bit": plan.storage == "eight_bit",
        "graphs": plan.graphs,
        "RAM_GiB": plan.ram_bytes / _GIB,
    }
    return f"{title} on {card} GB, against the card", "GiB", (OTHERS + needed) / _GIB, card, more


def _work(checkpoint: Checkpoint, footprint: Footprint, settings: TrainSettings) -> tuple[object, ...]:
    predictor = meta_predictor(checkpoint, settings, "bf16")
    work = count_work(partial(meta_pass, predictor, meta_batch(predictor, _IMAGE)))
    more = {"operators_uncompiled": work.operators, "GB_moved_uncompiled": work.moved_bytes / 1e9}
    title = f"{checkpoint.family} keeps, compiled against uncompiled"
    return title, "GiB", _kept_when_compiled(checkpoint, settings), _kept(footprint.activations), more


def _kept(activations: Activations) -> float:
    return (activations.outside + activations.kept.sum()) / _GIB


def _kept_when_compiled(checkpoint: Checkpoint, settings: TrainSettings) -> float:
    """With the compiler's own tracing and choice of what to keep, and without generating kernels."""
    predictor = meta_predictor(checkpoint, settings, "bf16")
    with patch.object(torch, "compile", partial(torch.compile, backend=aot_eager_decomp_partition)), fused_kernels():
        Blocks(predictor.model, META).follow(Placement(1, compiled=True))
        return _kept(count_activations(predictor, meta_batch(predictor, _IMAGE)))
