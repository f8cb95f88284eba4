"""The settings of training. Stored runs lack those that came later, so a new one's default must change nothing."""

import re
from dataclasses import dataclass

from ..errors import TagloomError
from .adapters import ADAPTERS
from .definition import Group, setting
from .optimizers import OPTIMIZERS
from .prompts import SamplePrompt, read_prompts

DEFAULT_SAMPLE_STEPS = 20
DEFAULT_CFG = 5.0
DEFAULT_STEPS = 1000
DEFAULT_INTERVAL = 250
MAX_PROMPTS = 16
MAX_RESOLUTIONS = 8


@dataclass(frozen=True)
class BasicSettings(Group):
    model: str | None = setting(None, "A checkpoint file, a diffusers folder or a Hugging Face name.")
    mode: str = setting(
        None,
        "Train a small LoRA, LoKr or LoHa, or fine-tune the full model. Default: lora, unless the preset is full.",
        choices=ADAPTERS.keys(),
    )
    preset: str = setting(
        "none",
        "Usual values for a character LoRA, a style LoRA or a full fine-tune. What you set yourself wins.",
        choices=("none", "character", "style", "full"),
    )
    steps: int | None = setting(
        None,
        f"Stop after this many steps. Default: a preset counts your images; without one, {DEFAULT_STEPS}.",
        1,
        10**9,
    )
    epochs: int | None = setting(None, "Stop after this many passes over the images.", 1, 10**6)
    batch_size: int = setting(1, "How many images it learns from at once. More need more VRAM.", 1, 4096)
    resolution: int = setting(
        None, "The size to train at, such as 1024. Images keep their shapes. Default: the model's own.", 64, 4096
    )
    train_text_encoder: bool = setting(None, "Train the text encoders too. Default: the preset's, or off.")
    clip_skip: int = setting(1, "Read the text encoder's n-th last layer. SD 2 and SDXL use at least 2.", 1, 12)
    prediction: str = setting(
        "auto",
        "What the model predicts. auto takes it from the checkpoint.",
        choices=("auto", "epsilon", "v_prediction"),
    )
    vae_file: str | None = setting(None, "A VAE file, for a model that has none or in place of its own.")


@dataclass(frozen=True)
class BucketSettings(Group):
    upscale: bool = setting(True, "Enlarge images that are smaller than the resolution. Off: train them at their size.")
    more_resolutions: str | None = setting(None, "Each image takes turns at these resolutions too, such as: 512, 768.")
    bucket_step: int | None = setting(
        None, "Buckets' sides are multiples of this. Default: 64, from 512 px up.", 8, 512
    )
    min_bucket_side: int | None = setting(None, "No bucket's side is shorter. Default: any shape up to 4:1.", 8, 4096)
    max_bucket_side: int | None = setting(None, "No bucket's side is longer. Default: any shape up to 4:1.", 64, 16384)
    fixed_size: str | None = setting(None, "Crop every image to this one size in place of buckets, such as: 512x768.")

    @property
    def other_resolutions(self) -> list[int]:
        return _sides("more_resolutions", self.more_resolutions, range(1, MAX_RESOLUTIONS), "512, 768")

    @property
    def only_size(self) -> list[int]:
        """Width and height, or nothing."""
        return _sides("fixed_size", self.fixed_size, range(2, 3), "512x768")


def _sides(name: str, text: str | None, counts: range, example: str) -> list[int]:
    words = re.findall(r"[^\s,;x×\[\]]+", (text or "").lower())
    sides = [int(word) for word in words if word.isdecimal() and len(word) < 5]
    are_sides = len(sides) == len(words) and all(64 <= side <= 4096 for side in sides)
    if text and not (are_sides and len(words) in counts):
        raise TagloomError(f"{name} cannot be '{text[:40]}'", f"Write sides of 64 to 4096 px, like {example}.")
    return list(map(int, words))


@dataclass(frozen=True)
class FlowSettings(Group):
    text_encoder_file: str | None = setting(
        None, "For a model file without one. The nodes and a webui look for it among their own."
    )
    clip_file: str | None = setting(None, "For a FLUX.1 file without it: CLIP-L.")
    timestep_sampling: str = setting(
        None,
        "sigmoid, the default, trains middling noise most. weighted is ai-toolkit's: heavy noise counts more.",
        choices=("sigmoid", "uniform", "weighted"),
    )
    timestep_shift: float | None = setting(
        None, "Above 1, heavy noise is trained more. Default: the model's, about 3 at 1024 px; 1 for Anima.", 0.1, 20
    )
    sigmoid_scale: float = setting(1.0, "Above 1, very light and very heavy noise are trained more often.", 0.01, 20)


@dataclass(frozen=True)
class LoraSettings(Group):
    rank: int = setting(
        None, "The LoRA's size. Higher holds more detail in a larger file. Default: the preset's, or 16.", 1, 10**6
    )
    alpha: float = setting(
        None,
        "Lower makes the LoRA learn more gently: it is scaled by alpha / rank. Default: the preset's, or the rank.",
        0.001,
        10**6,
    )
    conv_rank: int = setting(0, "Adapt the convolutions too (LoCon), at this rank. 0 leaves them alone.", 0, 10**6)
    dora: bool = setting(False, "Learn each weight's length apart from its direction (DoRA). Steps take longer.")
    lora_plus: float = setting(
        1.0, "Let one half of the LoRA learn this many times faster (LoRA+). Its paper uses 16.", 1, 256
    )
    initial_lora: str | None = setting(None, "A LoRA file to start from. It is not changed.")
    conv_alpha: float | None = setting(
        None, "The convolutions' alpha. Default: at the same alpha / rank.", 0.001, 10**6
    )


@dataclass(frozen=True)
class NetworkSettings(Group):
    layers: str = setting(
        "usual", "usual: attention and feed-forward layers. all: every layer.", choices=("usual", "all")
    )
    layer_filter: str | None = setting(
        None, "Train only layers with one of these in their name, such as: attn1, attn2, not down_blocks."
    )
    network_dropout: float = setting(0.0, "The chance of leaving out each value inside the LoRA.", 0, 0.95)
    rank_dropout: float = setting(0.0, "The chance of leaving out each rank of a layer, for an image.", 0, 0.95)
    module_dropout: float = setting(0.0, "The chance of leaving out a whole layer's LoRA, for an image.", 0, 0.95)
    max_weight_norm: float = setting(0.0, "Shrink any layer's change that grows larger. 1 is usual; 0 is off.", 0, 1000)
    train_norms: bool = setting(False, "Train the normalisation layers too, as LyCORIS can.")
    lokr_factor: int = setting(0, "A lower factor gives a larger LoKr. 4 to 16 is usual; 0 is the smallest.", 0, 4096)
    lokr_full_matrix: bool = setting(False, "Give a LoKr whole matrices, whatever its rank.")
    lokr_decompose_both: bool = setting(False, "Give a LoKr's small matrix the low rank too.")


@dataclass(frozen=True)
class OptimizerSettings(Group):
    optimizer: str = setting(
        None,
        "The method of learning. Default: the preset's, or adamw. Most others need a package.",
        choices=OPTIMIZERS.keys(),
    )
    learning_rate: float = setting(
        None, "How fast it learns. Default: the preset's; else 1e-4 for a LoRA, 5e-6 in full, 1 for prodigy.", 0, 1
    )
    text_encoder_lr: float | None = setting(
        None, "The text encoders' learning rate. Default: learning_rate, or a preset's if you set neither.", 0, 1
    )
    schedule: str = setting(
        "constant",
        "After the warm-up, the learning rate stays, or falls in this way until total_steps.",
        choices=("constant", "linear", "cosine", "cosine_with_restarts", "cosine_waves", "polynomial", "rex"),
    )
    warmup_steps: int = setting(10, "The learning rate rises over this many steps.", 0, 10**6)
    total_steps: int | None = setting(
        None, "Where a falling schedule ends. Set it to train in parts. Default: the run's last step.", 1, 10**9
    )
    accumulation: int = setting(1, "Batches per step. They count as one larger batch.", 1, 1024)
    weight_decay: float = setting(0.01, "Pulls the trained weights towards 0.", 0, 10)
    max_grad_norm: float = setting(1.0, "Clip gradients to this length. 0 turns clipping off.", 0, 1000)
    ema_decay: float = setting(0.0, "Save a moving average of the weights, such as 0.999. 0 turns it off.", 0, 0.99999)
    fused_backward: bool = setting(
        None,
        "Fine-tune in little memory: bf16 weights, each updated at once, unclipped. Default: the preset's, or off.",
    )
    optimizer_args: str | None = setting(None, "The optimizer's own arguments, such as: betas=0.9,0.99 eps=1e-6")
    warmup_share: float = setting(
        0.0, "The warm-up as a share of the run, such as 0.1, in place of warmup_steps.", 0, 1
    )
    schedule_floor: float = setting(0.0, "The share of the learning rate that a schedule falls to.", 0, 1)
    schedule_cycles: float = setting(1.0, "How often the rate restarts, or falls and rises in waves.", 0.0001, 10**6)
    schedule_power: float = setting(1.0, "The power of the polynomial schedule. 1 is a straight line.", 0.01, 100)
    text_encoder_steps: int | None = setting(None, "Stop training the text encoders after this step.", 1, 10**9)
    text_encoder_epochs: int | None = setting(None, "Stop training the text encoders after this epoch.", 1, 10**6)


@dataclass(frozen=True)
class LossSettings(Group):
    loss: str = setting(
        "mse",
        "How errors are counted. All but mse go easier on large ones. pseudo_huber is what kohya calls huber.",
        choices=("mse", "huber", "pseudo_huber", "smooth_l1", "l1"),
    )
    huber_delta: float = setting(0.1, "The error at which the Huber loss turns linear.", 0.0001, 100)
    min_snr_gamma: float = setting(
        None,
        "Weigh nearly clean timesteps less (Min-SNR). 5 is usual; 0 is off. Default: the preset's, or off.",
        0,
        100,
    )
    zero_terminal_snr: bool | None = setting(
        None, "The last timestep is pure noise. It needs v_prediction. Default: as the checkpoint says."
    )
    noise_offset: float = setting(0.0, "Helps with very dark and very bright pictures. 0.03 to 0.1 is usual.", 0, 1)
    min_timestep: int = setting(0, "The lowest timestep to train.", 0, 999)
    max_timestep: int = setting(1000, "Train only timesteps below this.", 1, 1000)
    masked_loss: bool = setting(False, "Learn only from what is white in NAME-masklabel.png, or else is opaque.")
    flip_p: float = setting(0.0, "The chance of a mirrored image, where the dataset's files set none.", 0, 1)
    huber_schedule: str = setting(
        "constant",
        "With snr or exponential, huber_delta rises to 1 as the noise falls.",
        choices=("constant", "snr", "exponential"),
    )
    debiased_estimation: bool = setting(False, "Weigh noisy timesteps more, and nearly clean ones less.")
    scale_v_loss: bool = setting(False, "Weigh a v-prediction model's timesteps as if it predicted noise.")
    adaptive_noise_scale: float = setting(0.0, "More noise offset for very dark and very bright images.", 0, 1)
    multires_noise_iterations: int = setting(0, "Add this many coarser layers of noise. 6 is usual; 0 is off.", 0, 64)
    multires_noise_discount: float = setting(0.3, "Each coarser layer is this much weaker.", 0, 1)
    input_perturbation: float = setting(0.0, "Extra noise that the model is not asked to predict. 0.1 is usual.", 0, 1)
    unmasked_weight: float = setting(0.0, "How much the black parts of a mask still count.", 0, 1)
    unmasked_probability: float = setting(0.0, "The chance of training an image without its mask.", 0, 1)
    normalise_masks: bool = setting(False, "Let a small mask count as much as a large one.")


@dataclass(frozen=True)
class SampleSettings(Group):
    samples: bool | None = setting(
        None, "Draw pictures while training. Default: in the nodes and the tab, or with sample_prompts or sample_every."
    )
    sample_prompts: str | None = setting(
        None,
        "One a line, or with ' | ' between. Each may end like: --w 832 --h 1216 --d 42. Default: the first caption.",
    )
    sample_negative: str | None = setting(None, "The samples' negative prompt. Default: the preset's, or none.")
    sample_every: int | None = setting(
        None, f"Steps between samples. Default: at each save, or every {DEFAULT_INTERVAL}.", 1, 10**9
    )
    sample_steps: int = setting(
        None, f"Denoising steps for each sample. Default: the preset's, or {DEFAULT_SAMPLE_STEPS}.", 1, 200
    )
    sample_cfg: float = setting(None, f"The samples' guidance scale. Default: the preset's, or {DEFAULT_CFG:g}.", 1, 30)
    validation_images: int = setting(
        0, "Keep this many images out of training, and mark the save with the lowest loss on them.", 0, 10_000
    )
    tensorboard: bool = setting(False, "Log to the run's tensorboard folder too. It needs the tensorboard package.")
    sample_every_epochs: int | None = setting(None, "Epochs between samples.", 1, 10**6)
    sampler: str | None = setting(
        None, "For SD's samples. Default: the preset's, or ddim.", choices=("ddim", "euler", "euler_a", "dpmpp_2m")
    )

    @property
    def prompts(self) -> list[SamplePrompt]:
        return read_prompts(self.sample_prompts or "")


@dataclass(frozen=True)
class MachineSettings(Group):
    device: str = setting("auto", "auto takes CUDA, else MPS, else the CPU.", choices=("auto", "cuda", "mps", "cpu"))
    precision: str = setting(
        "auto",
        "auto takes bf16 where the card has it, else fp16; fp32 on a CPU.",
        choices=("auto", "bf16", "fp16", "fp32"),
    )
    gradient_checkpointing: bool | None = setting(
        None, "Use less VRAM, and train more slowly. Default: only as far as your card needs it."
    )
    autotune: bool = setting(True, "Try ways to train faster on your GPU, and keep those that give the same result.")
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
        None, "Keep this many of the model's blocks in RAM, to save VRAM. Default: as your card needs.", 0, 1000
    )
    processes: int = setting(1, "Train on this many GPUs. Each takes batch_size images of every batch.", 1, 1024)
    shard: bool | None = setting(
        None,
        "Spread a full fine-tune's weights over the processes (FSDP2). Default: where the other settings allow it.",
    )


@dataclass(frozen=True)
class SaveSettings(Group):
    save_every: int | None = setting(
        None,
        "Save a model every n steps. Default: ten times with a LoRA preset; otherwise only at the end.",
        1,
        10**9,
    )
    keep_states: int = setting(2, "How many of the latest points to keep that training can resume from.", 1, 10**6)
    log_captions: bool = setting(False, "Write each trained caption to captions.jsonl in the run folder.")
    metadata_tags: bool = setting(
        True, "List the trained tags in the file, for hosts to suggest. Turned off, it holds no text of your dataset."
    )
    save_every_epochs: int | None = setting(None, "Save a model every n epochs.", 1, 10**6)
    save_precision: str | None = setting(
        None, "The saved file's numbers. Default: fp16; for a fine-tune, the model's.", choices=("fp16", "bf16", "fp32")
    )


@dataclass(frozen=True)
class ImportSettings(Group):
    not_honoured: str | None = setting(None, "The keys of another trainer's recipe that Tagloom cannot follow.")
    accept_recipe: bool = setting(False, "Train without those keys.")


TRAIN_GROUPS = {
    "Training": BasicSettings,
    "Image sizes": BucketSettings,
    "LoRA": LoraSettings,
    "Layers, dropout and LoKr": NetworkSettings,
    "Optimizer": OptimizerSettings,
    "Loss": LossSettings,
    "Model parts and timesteps": FlowSettings,
    "Samples and validation": SampleSettings,
    "Speed and memory": MachineSettings,
    "Saving": SaveSettings,
}
