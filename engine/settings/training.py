"""All settings of training together, and which of them cannot go with each other."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import TagloomError
from .adapters import ADAPTERS, AdapterSpec
from .optimizers import DEFAULT_OPTIMIZER, OPTIMIZERS, OptimizerSpec, read_arguments
from .training_groups import (
    MAX_PROMPTS,
    BasicSettings,
    BucketSettings,
    FlowSettings,
    ImportSettings,
    LoraSettings,
    LossSettings,
    MachineSettings,
    NetworkSettings,
    OptimizerSettings,
    SampleSettings,
    SaveSettings,
)

_USUAL_DECAY = OptimizerSettings.weight_decay


@dataclass(frozen=True)
class TrainSettings(
    ImportSettings,
    SaveSettings,
    MachineSettings,
    SampleSettings,
    FlowSettings,
    LossSettings,
    OptimizerSettings,
    NetworkSettings,
    LoraSettings,
    BucketSettings,
    BasicSettings,
):
    """Those that default to None but are not typed as optional are filled in by `presets.complete`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        usual_mode = "full" if self.preset == "full" else "lora"
        object.__setattr__(self, "mode", self.mode or usual_mode)
        if conflict := next(self._conflicts(), None):
            raise TagloomError(conflict)

    def _conflicts(self) -> Iterator[str]:
        if self.resolution and self.resolution % 8:
            yield f"resolution cannot be '{self.resolution}'. Use a multiple of 8, such as 512 or 1024."
        if any(side % 8 for side in (*self.other_resolutions, *self.only_size, self.bucket_step or 8)):
            yield "more_resolutions, fixed_size and bucket_step take multiples of 8, such as 64 or 768."
        if (self.min_bucket_side or 0) > (self.max_bucket_side or math.inf):
            yield "min_bucket_side must not be above max_bucket_side."
        for name in ("rank", "conv_rank"):
            if (rank := getattr(self, name) or 0) > self.adapter_spec.highest_rank:
                yield f"{name} cannot be '{rank}'. Use a whole number up to {self.adapter_spec.highest_rank}."
        if self.preset == "full" and not self.trains_base:
            yield "The preset full is for the mode full. Change one of them."
        if self.initial_lora and "initial_lora" not in self.adapter_spec.takes:
            yield "initial_lora is for the mode lora. Change one of them."
        if self.min_timestep >= self.max_timestep:
            yield "min_timestep must be below max_timestep."
        if len(self.prompts) > MAX_PROMPTS:
            yield f"sample_prompts holds over {MAX_PROMPTS} prompts. Remove some."
        if self.optimizer_spec.finds_rate:
            title = self.optimizer.capitalize()
            if self.lora_plus != 1 or self.text_encoder_lr not in (None, self.learning_rate):
                yield f"{title} finds one rate for all weights. Leave out text_encoder_lr and lora_plus."
            if self.learning_rate and self.learning_rate < 0.01:
                yield f"{title} finds its own rate, and learning_rate multiplies it. Leave learning_rate out."
        if self.optimizer_spec.averages and self.ema_decay:
            yield f"{self.optimizer} averages the weights by itself. Leave out ema_decay."
        is_set = self.weight_decay != _USUAL_DECAY
        is_contradicted = self.optimizer_arguments.get("weight_decay", self.weight_decay) != self.weight_decay
        if is_set and is_contradicted:
            yield "optimizer_args and weight_decay both set the decay. Leave out one of them."
        if self.fused_backward and not self.trains_base:
            yield "fused_backward is for the mode full. Turn it off."
        if self.fused_backward and not self.allows_fused_backward:
            yield "fused_backward needs bf16 and one process, and no accumulation, average or prodigy. Turn it off."
        if self.shard and not self.allows_sharding:
            yield "shard is for a fine-tune with adamw, and no ema_decay, fp16, filter or text encoders. Turn it off."
        for name in ("base_8bit", "int8_products", "blocks_to_swap"):
            if getattr(self, name) and self.trains_base:
                yield f"{name} is for the mode lora. Turn it off."
        if self.int8_products and self.base_8bit is False:
            yield "int8_products needs base_8bit. Leave that out."
        if self.cuda_graphs and self.blocks_to_swap:
            yield "cuda_graphs cannot replay swapped blocks. Leave out one of them."

    @property
    def adapter_spec(self) -> AdapterSpec:
        return ADAPTERS[self.mode]

    @property
    def optimizer_spec(self) -> OptimizerSpec:
        return OPTIMIZERS[self.optimizer or DEFAULT_OPTIMIZER]

    @property
    def optimizer_arguments(self) -> dict[str, Any]:
        return read_arguments(self.optimizer_args or "", self.optimizer or DEFAULT_OPTIMIZER)

    @property
    def decay(self) -> float:
        return self.optimizer_arguments.get("weight_decay", self.weight_decay)

    @property
    def drops_out(self) -> bool:
        return bool(self.network_dropout or self.rank_dropout or self.module_dropout)

    @property
    def tries_int8_products(self) -> bool:
        """On weights in 8 bits. Unasked, only where these would not fit the card in 16."""
        if self.int8_products is None:
            return self.autotune and self.base_8bit is None
        return self.int8_products

    @property
    def trains_base(self) -> bool:
        return self.adapter_spec.trains_base

    @property
    def allows_fused_backward(self) -> bool:
        if self.accumulation > 1 or self.processes > 1 or self.ema_decay or self.optimizer_spec.finds_rate:
            return False
        return self.precision in ("auto", "bf16") and not self.optimizer_spec.averages

    @property
    def allows_sharding(self) -> bool:
        if self.ema_decay or self.train_text_encoder or self.fused_backward or self.precision == "fp16":
            return False
        return self.trains_base and self.optimizer_spec.native and not self.layer_filter

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.processes
