"""The ways of training a model: the values of `mode`. This table needs no torch, so front ends can read it."""

from typing import NamedTuple

_HOME = __name__.removesuffix("settings.adapters") + "training.adapters"


class AdapterSpec(NamedTuple):
    title: str  # settings may stand in braces
    constructor: str  # of its `Adapter`, as module:name
    takes: tuple[str, ...] = ()  # among the settings that only some adapters use
    learning_rate: float = 1e-4
    trains_base: bool = False  # the result is a whole model, and not a file to load on top of one
    highest_rank: int = 1024


_SHARED = (
    *("rank", "alpha", "conv_rank", "conv_alpha", "dora", "layers", "train_norms"),
    *("rank_dropout", "module_dropout", "max_weight_norm"),
)
ADAPTERS = {
    "lora": AdapterSpec(
        "A LoRA of rank {rank}", f"{_HOME}.lora:Lora", (*_SHARED, "lora_plus", "network_dropout", "initial_lora")
    ),
    "full": AdapterSpec("A full fine-tune", f"{_HOME}.full:FullFineTune", learning_rate=5e-6, trains_base=True),
    "lokr": AdapterSpec(
        "A LoKr",
        f"{_HOME}.lokr:Lokr",
        (*_SHARED, "lokr_factor", "lokr_full_matrix", "lokr_decompose_both"),
        highest_rank=10**6,  # recipes ask for whole matrices with a huge rank
    ),
    "loha": AdapterSpec("A LoHa of rank {rank}", f"{_HOME}.loha:Loha", _SHARED),
}
