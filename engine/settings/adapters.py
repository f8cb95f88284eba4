"""The ways of training a model: the values of `mode`. This table needs no torch, so front ends can read it."""

from typing import NamedTuple

_HOME = __name__.removesuffix("settings.adapters") + "training.adapters"


class AdapterSpec(NamedTuple):
    title: str  # settings may stand in braces
    constructor: str  # of its `Adapter`, as module:name
    takes: tuple[str, ...] = ()  # among the settings that only some adapters use
    learning_rate: float = 1e-4
    trains_base: bool = False  # the result is a whole model, and not a file to load on top of one


ADAPTERS = {
    "lora": AdapterSpec(
        "A LoRA of rank {rank}", f"{_HOME}.lora:Lora", takes=("rank", "alpha", "conv_rank", "dora", "lora_plus")
    ),
    "full": AdapterSpec("A full fine-tune", f"{_HOME}.full:FullFineTune", learning_rate=5e-6, trains_base=True),
}
