"""The bytes that the larger models need on a small card, counted by the product's own planner. These are estimates."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from counting import meta_trainer, one_attention_kernel

from tagloom.engine.training.memory import count_activations, plan_memory

_GIB = 2**30
_OTHERS = _GIB  # the CUDA context and a desktop
_CASES = (
    ("sdxl", 8, {"preset": "character"}),
    ("sdxl", 24, {"preset": "full"}),
    ("anima", 8, {"preset": "character"}),
    ("anima", 8, {"preset": "character", "base_8bit": True}),
    ("flux", 24, {"preset": "character", "base_8bit": True}),
)


def cases(scratch: Path, options: Namespace) -> Iterator[tuple[object, ...]]:
    for family, card, settings in _CASES:
        trainer, like = meta_trainer(family, 1024, options.tiny, **settings)
        with one_attention_kernel():
            activations = count_activations(trainer, like, 128**2)
        gradients = [leaf.grad for leaf in trainer.adapter.leaves if leaf.grad is not None]
        weights = {
            *trainer.model.denoiser.parameters(),
            *trainer.model.denoiser.buffers(),
            *trainer.adapter.leaves,
            *gradients,
        }
        resident = _OTHERS + sum(weight.numel() * weight.element_size() for weight in weights)
        plan = plan_memory(trainer, activations, card * _GIB - resident)
        more = {"checkpointed_blocks": len(plan.checkpointed), "blocks": len(activations.kept)}
        yield f"{family} with {settings}, 1024 px, against the card", "GiB", (resident + plan.needed) / _GIB, card, more
