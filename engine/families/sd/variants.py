"""How SD 1.x, SD 2.x and SDXL differ, and the diffusers configs that follow from their sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..parts.clip import Encoder

UNET_PREFIX = "model.diffusion_model."
VAE_PREFIX = "first_stage_model."
SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "num_train_timesteps": 1000}


@dataclass(frozen=True)
class Variant:
    encoders: tuple[Encoder, ...]
    resolution: int
    latent_scale: float
    clip_skip: int  # the least
    kohya_name: str
    spec_name: str


VARIANTS = {
    "sd15": Variant(
        (Encoder("text_encoder", "cond_stage_model.transformer.", "lora_te"),),
        512, 0.18215, 1, "sd_v1", "stable-diffusion-v1",
    ),
    "sd2": Variant(
        (Encoder("text_encoder", "cond_stage_model.model.", "lora_te", open_clip=True),),
        768, 0.18215, 2, "sd_v2", "stable-diffusion-v2-512",
    ),
    "sdxl": Variant(
        (
            Encoder("text_encoder", "conditioner.embedders.0.transformer.", "lora_te1"),
            Encoder("text_encoder_2", "conditioner.embedders.1.model.", "lora_te2", open_clip=True, pooled=True),
        ),
        1024, 0.13025, 2, "sdxl_base_v1-0", "stable-diffusion-xl-v1-base",
    ),
}  # fmt: skip


def part_prefix(family: str, part: str) -> str:
    """Of its keys in a single file."""
    encoders = {encoder.part: encoder.prefix for encoder in VARIANTS[family].encoders}
    return {"unet": UNET_PREFIX, "vae": VAE_PREFIX, **encoders}[part]


def unet_config(
    family: str, widths: Sequence[int], resnets: int, depths: Sequence[int], context: int, added: int = 0
) -> dict[str, Any]:
    """`depths` counts each level's transformer layers. `added` is the width of SDXL's pooled text and sizes."""
    config = {
        "block_out_channels": list(widths),
        "layers_per_block": resnets,
        "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths],
        "up_block_types": ["CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in reversed(depths)],
        "transformer_layers_per_block": [max(depth, 1) for depth in depths],
        "cross_attention_dim": context,
        # Despite its name, diffusers takes this as the number of heads.
        "attention_head_dim": 8 if family == "sd15" else [max(width // 64, 1) for width in widths],
        "use_linear_projection": family != "sd15",
    }
    if added:
        config |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": added,
        }
    return config


def whole_depth(family: str, config: dict[str, Any]) -> int:
    """A text encoder's layers as clip skip counts them. SD 2's config omits the last."""
    layers = int(config["num_hidden_layers"])
    return layers + 1 if family == "sd2" else layers
