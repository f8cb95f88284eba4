"""Recognising FLUX.1 and Anima, finding their other parts' files, and reading sizes from the tensors' shapes."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...errors import TagloomError
from ...files import typed_path
from ...settings import SETTINGS, TrainSettings, schema
from ...settings.training import FlowSettings
from ..checkpoint import Checkpoint, Config, Shapes, count_keys, part_configs, read_header, read_json, within
from ..sd.layout import sized_clip, sized_vae
from ..sd.variants import Encoder

CLIP_L = Encoder("text_encoder", "", "", pooled=True)
FLUX_VAE: Config = {  # where it differs from Stable Diffusion's
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
_CLASSES = {"FluxTransformer2DModel": "flux", "CosmosTransformer3DModel": "anima"}
_ONLY_FOR_SD = (
    "train_text_encoder",
    "clip_skip",
    "prediction",
    "zero_terminal_snr",
    "min_snr_gamma",
    "conv_rank",
    "dora",
)


def _flux(shapes: Shapes) -> Config:
    (width, inputs), (head,) = shapes["img_in.weight"], shapes["double_blocks.0.img_attn.norm.key_norm.scale"]
    return {
        "in_channels": inputs,
        "num_layers": count_keys(shapes, "double_blocks.{}.img_mod.lin.weight".format),
        "num_single_layers": count_keys(shapes, "single_blocks.{}.linear1.weight".format),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "joint_attention_dim": shapes["txt_in.weight"][1],
        "pooled_projection_dim": shapes["vector_in.in_layer.weight"][1],
        "guidance_embeds": "guidance_in.in_layer.weight" in shapes,
        "axes_dims_rope": [head // 8, 7 * head // 16, 7 * head // 16],
    }


def _flux_vae(shapes: Shapes) -> Config:
    if shapes["decoder.conv_in.weight"][1] != 16:
        raise KeyError("vae")
    return sized_vae("sd15", shapes) | FLUX_VAE


def _t5(shapes: Shapes) -> Config:
    inner, width = shapes["encoder.block.0.layer.1.DenseReluDense.wi_0.weight"]
    heads = shapes["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"][1]
    return {
        "vocab_size": shapes["shared.weight"][0],
        "d_model": width,
        "d_ff": inner,
        "d_kv": shapes["encoder.block.0.layer.0.SelfAttention.q.weight"][0] // heads,
        "num_heads": heads,
        "num_layers": count_keys(shapes, "encoder.block.{}.layer.0.layer_norm.weight".format),
        "feed_forward_proj": "gated-gelu",
    }


def _cosmos(shapes: Shapes) -> Config:
    width, (head,) = shapes["x_embedder.proj.1.weight"][0], shapes["blocks.0.self_attn.q_norm.weight"]
    return {
        "num_attention_heads": width // head,
        "attention_head_dim": head,
        "num_layers": count_keys(shapes, "blocks.{}.mlp.layer1.weight".format),
        "text_embed_dim": shapes["blocks.0.cross_attn.k_proj.weight"][1],
        "adaln_lora_dim": shapes["blocks.0.adaln_modulation_mlp.1.weight"][0],
        "rope_scale": [1.0, 4.0, 4.0],
        "extra_pos_embed_type": None,
    }


def _conditioner(shapes: Shapes) -> Config:
    (vocabulary, target), (width, source) = shapes["embed.weight"], shapes["blocks.0.cross_attn.k_proj.weight"]
    return {
        "source_dim": source,
        "target_dim": target,
        "model_dim": width,
        "num_layers": count_keys(shapes, "blocks.{}.norm_mlp.weight".format),
        "num_attention_heads": width // shapes["blocks.0.cross_attn.q_norm.weight"][0],
        "target_vocab_size": vocabulary,
    }


def _qwen(shapes: Shapes) -> Config:
    (vocabulary, width), (head,) = shapes["embed_tokens.weight"], shapes["layers.0.self_attn.q_norm.weight"]
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shapes["layers.0.mlp.up_proj.weight"][0],
        "num_hidden_layers": count_keys(shapes, "layers.{}.mlp.up_proj.weight".format),
        "num_attention_heads": shapes["layers.0.self_attn.q_proj.weight"][0] // head,
        "num_key_value_heads": shapes["layers.0.self_attn.k_proj.weight"][0] // head,
        "head_dim": head,
        "rope_theta": 1e6,
    }


class Part(NamedTuple):
    title: str
    setting: str | None  # that names its file, where the model's file lacks it
    telltale: str  # a key. What stands before it in a file is the part's prefix
    sizes: Callable[[Shapes], Config]


PARTS = {
    "flux": {
        "transformer": Part("transformer", None, "double_blocks.0.img_attn.norm.key_norm.scale", _flux),
        "text_encoder": Part(
            "CLIP-L",
            "clip_file",
            "text_model.encoder.layers.0.mlp.fc1.weight",
            lambda shapes: sized_clip(CLIP_L, shapes),
        ),
        "text_encoder_2": Part("T5-XXL", "text_encoder_file", "encoder.block.0.layer.0.SelfAttention.q.weight", _t5),
        "vae": Part("VAE", "vae_file", "encoder.down.0.block.0.conv1.weight", _flux_vae),
    },
    "anima": {
        "transformer": Part("transformer", None, "blocks.0.adaln_modulation_mlp.1.weight", _cosmos),
        "text_conditioner": Part("text adapter", None, "blocks.0.norm_cross_attn.weight", _conditioner),
        "text_encoder": Part("Qwen3", "text_encoder_file", "layers.0.self_attn.q_norm.weight", _qwen),
        "vae": Part(
            "Qwen-Image VAE",
            "vae_file",
            "decoder.middle.0.residual.0.gamma",
            lambda shapes: {"base_dim": shapes["encoder.conv1.weight"][0]},
        ),
    },
}


def describe_file(path: Path, shapes: Shapes) -> Checkpoint | None:
    """With the parts that this file holds."""
    for family, parts in PARTS.items():
        checkpoint = Checkpoint(str(path), path.name, family, 1024, 1, {}, tokenizer="t5")
        for name in parts:
            checkpoint = _with_part(checkpoint, name, path, shapes) or checkpoint
        if all(part.setting or name in checkpoint.places for name, part in parts.items()):
            return _checked(checkpoint)
    return None


def folder_family(path: Path) -> str | None:
    config = path / "transformer" / "config.json"
    family = _CLASSES.get(read_json(config).get("_class_name", "")) if config.is_file() else None
    return None if family == "anima" and not (path / "text_conditioner").is_dir() else family


def describe_folder(path: Path, name: str) -> Checkpoint | None:
    if not (family := folder_family(path)):
        return None
    return _checked(Checkpoint(str(path), name, family, 1024, 1, part_configs(path, PARTS[family]), tokenizer="t5"))


def assembled(checkpoint: Checkpoint, settings: TrainSettings) -> Checkpoint:
    """Any family's checkpoint with the parts that the settings name. It refuses settings that the family cannot use."""
    parts = PARTS.get(checkpoint.family, {})
    for name in _ONLY_FOR_SD if parts else schema(FlowSettings):
        if getattr(settings, name) not in (SETTINGS[name].default, False):
            raise TagloomError(f"{name} does not apply to {checkpoint.family} models", "Leave it at its default.")
    if parts and settings.resolution and (settings.resolution % 16 or settings.resolution < 128):
        raise TagloomError(f"resolution cannot be '{settings.resolution}'", "Use a multiple of 16, from 128 up.")
    for name, part in parts.items():
        if part.setting and (given := getattr(settings, part.setting)):
            if not (found := _with_part(checkpoint, name, path := typed_path(given), read_header(path)[0])):
                raise TagloomError(f"not this model's {part.title}", f"Set {part.setting} to another file.", path)
            checkpoint = found
        elif name not in checkpoint.configs:
            raise TagloomError(f"holds no {part.title}", f"Set {part.setting} to that file.", checkpoint.path)
    return _fitting(checkpoint) if parts else checkpoint


def _with_part(checkpoint: Checkpoint, name: str, path: Path, shapes: Shapes) -> Checkpoint | None:
    part = PARTS[checkpoint.family][name]
    prefix = next((key.removesuffix(part.telltale) for key in shapes if key.endswith(part.telltale)), None)
    try:
        sizes = part.sizes(within(shapes, prefix)) if prefix is not None else None
    except (KeyError, ValueError):
        return None
    places = checkpoint.places | {name: [str(path), prefix or ""]}
    return replace(checkpoint, configs=checkpoint.configs | {name: sizes}, places=places) if sizes else None


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.family == "flux" and checkpoint.configs["transformer"].get("in_channels", 64) != 64:
        raise TagloomError("a Fill, Canny or Depth model, or one in 4 bits", "Train on plain FLUX.1.", checkpoint.path)
    return checkpoint


def _fitting(checkpoint: Checkpoint) -> Checkpoint:
    """The hosts' folders hold other sizes of the same text encoders too."""
    configs = checkpoint.configs
    for part, size, reader, wanted in (
        ("text_encoder", "hidden_size", "transformer", "pooled_projection_dim"),
        ("text_encoder_2", "d_model", "transformer", "joint_attention_dim"),
        ("text_encoder", "hidden_size", "text_conditioner", "source_dim"),
    ):
        if wanted in configs.get(reader, ()) and configs[part][size] != configs[reader][wanted]:
            title, setting, *_ = PARTS[checkpoint.family][part]
            raise TagloomError(f"This {title} has another size than the model needs", f"Set {setting} to another file.")
    return checkpoint
