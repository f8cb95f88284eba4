"""The optimizers: the values of `optimizer`. This table needs no torch, so front ends can read it."""

import ast
import re
from typing import Any, NamedTuple

from ..errors import TagloomError, suggestion


class OptimizerSpec(NamedTuple):
    constructor: str  # as module:name. It is given torch's parameter groups, and `arguments`
    state_bytes: int  # for each weight
    arguments: dict[str, Any]
    package: str | None = None  # the module that it needs, beyond Tagloom's own
    native: bool = False  # torch's own, which can be fused, sharded and replayed in a CUDA graph
    finds_rate: bool = False  # and learning_rate multiplies that
    has_group_state: bool = False  # it keeps some of what it learns in its groups
    options: str = ""  # those of its arguments that optimizer_args may set
    averages: bool = False  # schedule-free: `eval` gives the weights to save
    groups_by_network: bool = False  # it finds a rate for each group, and the text encoders need their own

    @property
    def usual_options(self) -> dict[str, Any]:
        """Those of `options` that Tagloom sets by itself."""
        return {name: value for name, value in self.arguments.items() if name in self.options.split()}


DEFAULT_OPTIMIZER = "adamw"
OPTIMIZERS = {
    "adamw": OptimizerSpec("torch.optim:AdamW", 8, {}, native=True, options="betas eps amsgrad"),
    "adamw8bit": OptimizerSpec("bitsandbytes.optim:AdamW8bit", 2, {}, "bitsandbytes", options="betas eps"),
    "adafactor": OptimizerSpec(
        "transformers.optimization:Adafactor",
        0,
        {"lr": None, "scale_parameter": False, "relative_step": False},
        options="eps clip_threshold decay_rate beta1 scale_parameter relative_step warmup_init",
    ),
    "prodigy": OptimizerSpec(
        "prodigyopt:Prodigy",
        16,
        {"use_bias_correction": True, "safeguard_warmup": True},  # as its authors advise for diffusion
        "prodigyopt",
        finds_rate=True,
        has_group_state=True,
        options="betas beta3 eps decouple use_bias_correction safeguard_warmup d0 d_coef growth_rate slice_p",
    ),
    "came": OptimizerSpec(
        "pytorch_optimizer:CAME",
        4,
        {},
        "pytorch_optimizer",
        has_group_state=True,
        options="betas weight_decouple fixed_decay clip_threshold ams_bound eps1 eps2",
    ),
    "lion": OptimizerSpec(
        "pytorch_optimizer:Lion", 4, {}, "pytorch_optimizer", options="betas weight_decouple fixed_decay"
    ),
    "adamw_schedule_free": OptimizerSpec(
        "schedulefree:AdamWScheduleFree",
        8,
        {},
        "schedulefree",
        has_group_state=True,
        options="betas eps warmup_steps r weight_lr_power",
        averages=True,
    ),
    "prodigy_plus_schedule_free": OptimizerSpec(
        "prodigyplus:ProdigyPlusScheduleFree",
        5,
        {"stochastic_rounding": False},  # it is for bf16 weights, and would draw from torch's own generator
        "prodigyplus",
        finds_rate=True,
        has_group_state=True,
        options=(
            "betas beta3 eps weight_decay_by_lr d0 d_coef d_limiter prodigy_steps schedulefree_c split_groups "
            "split_groups_mean factored factored_fp32 use_bias_correction use_stableadamw use_schedulefree use_speed "
            "use_cautious use_grams use_adopt use_orthograd use_focus"
        ),
        averages=True,
        groups_by_network=True,
    ),
    "dadapt_adam": OptimizerSpec(
        "dadaptation:DAdaptAdam",
        12,
        {"decouple": True},
        "dadaptation",
        finds_rate=True,
        has_group_state=True,
        options="betas eps decouple use_bias_correction d0 growth_rate",
    ),
}
_LONGEST_VALUE = 100


def read_arguments(text: str, optimizer: str) -> dict[str, Any]:
    """From kohya's form: `betas=0.9,0.99 eps=1e-6`. Values are numbers and switches, never code."""
    known = [*OPTIMIZERS[optimizer].options.split(), "weight_decay"]
    arguments = {}
    for name, value in split_arguments(text).items():
        if name not in known:
            raise TagloomError(f"optimizer_args cannot set '{name[:40]}' for {optimizer}", suggestion(name, known))
        arguments[name] = _literal(name, value)
    return arguments


def split_arguments(text: str) -> dict[str, str]:
    before, *rest = re.split(r"(?<!\w)([A-Za-z_]\w*)\s*=", re.sub("[\"']", " ", text))
    if before.strip(" ,[\n"):
        raise TagloomError(f"'{before.strip()[:40]}' is no argument", "Write each as name=value.")
    return {name: value.strip(" ,\n") for name, value in zip(rest[::2], rest[1::2], strict=True)}


def _literal(name: str, text: str) -> Any:
    try:
        value = ""
        if len(text) <= _LONGEST_VALUE:
            value = ast.literal_eval(text.capitalize().replace("Inf", "1e999"))
    except (ValueError, SyntaxError, TypeError):
        value = ""
    parts = value if isinstance(value, tuple | list) else [value]
    is_numeric = all(isinstance(part, int | float) for part in parts)
    if name == "weight_decay":
        is_numeric = isinstance(value, int | float) and value >= 0
    elif value is None:
        return None
    if not is_numeric:
        raise TagloomError(f"optimizer_args cannot set {name} to '{text[:40]}'", "Use numbers, True or False.")
    return tuple(value) if isinstance(value, list) else value
