"""The optimizers: the values of `optimizer`. This table needs no torch, so front ends can read it."""

from typing import Any, NamedTuple


class OptimizerSpec(NamedTuple):
    constructor: str  # as module:name. It is given torch's parameter groups, and `arguments`
    state_bytes: int  # for each weight
    arguments: dict[str, Any]
    package: str | None = None  # that it needs, beyond Tagloom's own
    native: bool = False  # torch's own, which can be fused, sharded and replayed in a CUDA graph
    finds_rate: bool = False  # one for all weights, which learning_rate multiplies
    group_state: tuple[str, ...] = ()  # what it learns and keeps in its groups


DEFAULT_OPTIMIZER = "adamw"
OPTIMIZERS = {
    "adamw": OptimizerSpec("torch.optim:AdamW", 8, {}, native=True),
    "adamw8bit": OptimizerSpec("bitsandbytes.optim:AdamW8bit", 2, {}, package="bitsandbytes"),
    "adafactor": OptimizerSpec(
        "transformers.optimization:Adafactor", 0, {"lr": 0.0, "scale_parameter": False, "relative_step": False}
    ),
    "prodigy": OptimizerSpec(
        "prodigyopt:Prodigy",
        16,
        {"use_bias_correction": True, "safeguard_warmup": True},  # as its authors advise for diffusion
        package="prodigyopt",
        finds_rate=True,
        group_state=("d", "d_max", "d_numerator", "k"),
    ),
}
