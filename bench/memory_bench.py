"""The bytes that the larger models need on a small card, counted by the product's own planner. These are estimates."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from counting import blank_checkpoint

from tagloom.engine.training.placement.footprint import Workload
from tagloom.engine.training.placement.plan import Card, plan_placement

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
        checkpoint, completed = blank_checkpoint(family, 1024, options.tiny, **settings)
        plan = plan_placement(checkpoint, completed, Workload(1024, 1024), Card(card * _GIB - _OTHERS, "bf16"))
        more = {"checkpointed_blocks": len(plan.checkpointed), "blocks": plan.blocks}
        yield (
            f"{family} with {settings}, 1024 px, against the card",
            "GiB",
            (_OTHERS + plan.needed_bytes) / _GIB,
            card,
            more,
        )
