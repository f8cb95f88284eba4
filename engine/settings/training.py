"""The settings of training. Stored runs lack those that came later, so a new one's default must change nothing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import TagloomError
from .adapters import ADAPTERS, AdapterSpec
from .definition import Group, setting
from .optimizers import DEFAULT_OPTIMIZER, OPTIMIZERS, OptimizerSpec

DEFAULT_STEPS = 1000
DEFAULT_INTERVAL = 250
MAX_PROMPTS = 16


@dataclass(frozen=True)
class BasicSettings(Group):
    model: str | None = setting(None, "A checkpoint file, a diffusers folder or a Hugging Face name.")
    mode: str = setting(
        None,
        "Train a small LoRA, or fine-tune the full model. Default: lora, unless the preset is full.",
        choices=ADAPTERS.keys(),
    )
    preset: str = setting(
        "none",
        "Usual values for a character LoRA, a style LoRA or a full fine-tune. What you set yourself wins.",
        choices=("none", "character", "style", "full"),
    )
    steps: int | None = setting(
        None, f"Stop after this many steps. Default: {DEFAULT_STEPS}, unless epochs is set.", 1, 10**9
    )
    epochs: int | None = setting(None, "Stop after this many passes over the images.", 1, 10**6)
    batch_size: int = setting(1, "Images per batch, in each process.", 1, 4096)
    resolution: int = setting(None, "Images are scaled to about this size squared. Default: the model's own.", 64, 4096)
    train_text_encoder: bool = setting(False, "Train the text encoders too.")
    clip_skip: int = setting(1, "Read the text encoder's n-th last layer. SD 2 and SDXL use at least 2.", 1, 12)
    prediction: str = setting(
        "auto",
        "What the model predicts. auto takes it from the checkpoint.",
        choices=("auto", "epsilon", "v_prediction"),
    )
    vae_file: str | None = setting(None, "A VAE file, for a model that has none or in place of its own.")


@dataclass(frozen=True)
class FlowSettings(Group):
    text_encoder_file: str | None = setting(None, "For a model file without it: T5-XXL for FLUX, Qwen3 0.6B for Anima.")
    clip_file: str | None = setting(None, "For a FLUX file without it: CLIP-L.")
    timestep_sampling: str = setting(
        None, "sigmoid, the default, trains middling noise most.", choices=("sigmoid", "uniform")
    )
    timestep_shift: float | None = setting(
        None, "Above 1, heavy noise is trained more. Default: 1 for Anima; for FLUX by size, 3.16 at 1024 px.", 0.1, 20
    )


@dataclass(frozen=True)
class LoraSettings(Group):
    rank: int = setting(
        None, "The LoRA's size. Higher holds more detail in a larger file. Default: the preset's, or 16.", 1, 1024
    )
    alpha: float = setting(
        None, "The LoRA is scaled by alpha / rank. Default: the rank, or half of it in a preset.", 0.001, 4096
    )
    conv_rank: int = setting(0, "Adapt the convolutions too (LoCon), at this rank. 0 leaves them alone.", 0, 1024)
    dora: bool = setting(False, "Learn each weight's length apart from its direction (DoRA). Steps take longer.")
    lora_plus: float = setting(1.0, "The up factors learn this many times faster (LoRA+). Its paper uses 16.", 1, 256)
    initial_lora: str | None = setting(None, "A LoRA file to start from. It is not changed.")


@dataclass(frozen=True)
class OptimizerSettings(Group):
    optimizer: str = setting(
        None,
        "Default: the preset's, or adamw. adamw8bit needs bitsandbytes, and prodigy needs prodigyopt.",
        choices=OPTIMIZERS.keys(),
    )
    learning_rate: float = setting(
        None, "Default: the preset's, or 1e-4 for a LoRA and 5e-6 for a full fine-tune. For prodigy, 1.", 0, 1
    )
    text_encoder_lr: float | None = setting(None, "The text encoders' learning rate. Default: learning_rate.", 0, 1)
    schedule: str = setting(
        "constant",
        "After the warm-up, the learning rate stays, or falls to 0 at total_steps.",
        choices=("constant", "linear", "cosine"),
    )
    warmup_steps: int = setting(10, "The learning rate rises over this many steps.", 0, 10**6)
    total_steps: int | None = setting(
        None, "Where a falling schedule ends. Set it to train in parts. Default: the run's last step.", 1, 10**9
    )
    accumulation: int = setting(1, "Batches per step. They count as one larger batch.", 1, 1024)
    weight_decay: float = setting(0.01, "Pulls the trained weights towards 0.", 0, 1)
    max_grad_norm: float = setting(1.0, "Clip gradients to this length. 0 turns clipping off.", 0, 1000)
    ema_decay: float = setting(0.0, "Save a moving average of the weights, such as 0.999. 0 turns it off.", 0, 0.99999)
    fused_backward: bool = setting(
        None,
        "Fine-tune in little memory: bf16 weights, each updated at once, unclipped. Default: the preset's, or off.",
    )


@dataclass(frozen=True)
class LossSettings(Group):
    loss: str = setting("mse", "huber gives large errors less weight.", choices=("mse", "huber"))
    huber_delta: float = setting(0.1, "The error at which the Huber loss turns linear.", 0.0001, 100)
    min_snr_gamma: float = setting(0.0, "Weigh nearly clean timesteps less (Min-SNR). 5 is usual; 0 is off.", 0, 100)
    zero_terminal_snr: bool | None = setting(
        None, "The last timestep is pure noise. It needs v_prediction. Default: as the checkpoint says."
    )
    noise_offset: float = setting(0.0, "Helps with very dark and very bright pictures. 0.03 to 0.1 is usual.", 0, 1)
    min_timestep: int = setting(0, "The lowest timestep to train.", 0, 999)
    max_timestep: int = setting(1000, "Train only timesteps below this.", 1, 1000)
    masked_loss: bool = setting(False, "Learn only from what is white in NAME-masklabel.png, or else is opaque.")
    flip_p: float = setting(0.0, "The chance of a mirrored image, where the dataset's files set none.", 0, 1)


@dataclass(frozen=True)
class SampleSettings(Group):
    samples: bool | None = setting(
        None, "Draw pictures while training. Default: in the nodes and the tab, or with sample_prompts or sample_every."
    )
    sample_prompts: str | None = setting(None, "One a line, or with ' | ' between. Default: the first caption.")
    sample_negative: str | None = setting(None, "The samples' negative prompt.")
    sample_every: int | None = setting(None, "Steps between samples. Default: as between states.", 1, 10**9)
    sample_steps: int = setting(20, "Denoising steps for each sample.", 1, 200)
    sample_cfg: float = setting(5.0, "The samples' guidance scale.", 1, 30)
    validation_images: int = setting(
        0, "Keep this many images out of training, and mark the save with the lowest loss on them.", 0, 10_000
    )
    tensorboard: bool = setting(False, "Log to the run's tensorboard folder too. It needs the tensorboard package.")

    @property
    def prompts(self) -> list[str]:
        return [line.strip() for line in re.split(r"\n| \| ", self.sample_prompts or "") if line.strip()]


@dataclass(frozen=True)
class MachineSettings(Group):
    device: str = setting("auto", "auto takes CUDA, else MPS, else the CPU.", choices=("auto", "cuda", "mps", "cpu"))
    precision: str = setting(
        "auto",
        "auto takes bf16 where the card has it, else fp16; fp32 on a CPU.",
        choices=("auto", "bf16", "fp16", "fp32"),
    )
    gradient_checkpointing: bool | None = setting(
        None, "Trade speed for memory. Default: for as many blocks as the card demands."
    )
    autotune: bool = setting(
        True, "Try the fast ways on your GPU, and keep those that are right and faster. Off: only those that you set."
    )
    cuda_graphs: bool | None = setting(None, "Replay a LoRA's steps as CUDA graphs. Default: where that is faster.")
    compile: bool | None = setting(
        None, "Compile the model's blocks. On a GPU it needs Triton. Default: where the run is long enough to gain."
    )
    base_8bit: bool | None = setting(
        None, "Hold the frozen weights under a LoRA in 8 bits. Default: where they would not fit the card otherwise."
    )
    int8_products: bool | None = setting(
        None, "Multiply in 8 bits too: faster, and less exact. Default: where the weights would not fit otherwise."
    )
    blocks_to_swap: int | None = setting(
        None, "Keep this many of the model's blocks in RAM while they are idle. Default: as the card demands.", 0, 1000
    )
    processes: int = setting(1, "Train on this many GPUs. Each takes batch_size images of every batch.", 1, 1024)
    shard: bool | None = setting(
        None,
        "Spread a full fine-tune's weights over the processes (FSDP2). Default: where the other settings allow it.",
    )


@dataclass(frozen=True)
class SaveSettings(Group):
    save_every: int | None = setting(
        None, f"Save a model and a state every n steps. Default: a state alone, every {DEFAULT_INTERVAL}.", 1, 10**9
    )
    keep_states: int = setting(2, "How many of the latest states to keep for resuming.", 1, 10**6)
    log_captions: bool = setting(False, "Write each trained caption to captions.jsonl in the run folder.")
    metadata_tags: bool = setting(
        True, "List the trained tags in the file, for hosts to suggest. Turned off, it holds no text of your dataset."
    )


TRAIN_GROUPS = {
    "Training": BasicSettings,
    "LoRA": LoraSettings,
    "Optimizer": OptimizerSettings,
    "Loss": LossSettings,
    "FLUX and Anima": FlowSettings,
    "Samples and validation": SampleSettings,
    "Speed and memory": MachineSettings,
    "Saving": SaveSettings,
}


@dataclass(frozen=True)
class TrainSettings(
    SaveSettings,
    MachineSettings,
    SampleSettings,
    FlowSettings,
    LossSettings,
    OptimizerSettings,
    LoraSettings,
    BasicSettings,
):
    """Those that default to None but are not typed as optional are filled in by `presets.complete`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "mode", self.mode or ("full" if self.preset == "full" else "lora"))
        if conflict := next(self._conflicts(), None):
            raise TagloomError(conflict)

    def _conflicts(self) -> Iterator[str]:
        if self.resolution and self.resolution % 8:
            yield f"resolution cannot be '{self.resolution}'. Use a multiple of 8, such as 512 or 1024."
        if self.preset == "full" and not self.trains_base:
            yield "The preset full is for the mode full. Change one of them."
        if self.initial_lora and self.trains_base:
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
        if self.fused_backward and not self.trains_base:
            yield "fused_backward is for the mode full. Turn it off."
        if self.fused_backward and not self.allows_fused_backward:
            yield "fused_backward needs bf16 and one process, without accumulation, ema_decay or prodigy. Turn it off."
        if self.shard and not self.allows_sharding:
            yield "shard is for a full fine-tune with adamw, without ema_decay, fp16 or text encoders. Turn it off."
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
    def trains_base(self) -> bool:
        return self.adapter_spec.trains_base

    @property
    def allows_fused_backward(self) -> bool:
        if self.accumulation > 1 or self.processes > 1 or self.ema_decay or self.optimizer_spec.finds_rate:
            return False
        return self.precision in ("auto", "bf16")

    @property
    def allows_sharding(self) -> bool:
        if self.ema_decay or self.train_text_encoder or self.fused_backward or self.precision == "fp16":
            return False
        return self.trains_base and self.optimizer_spec.native

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.processes

    @property
    def state_interval(self) -> int:
        return self.save_every or DEFAULT_INTERVAL
