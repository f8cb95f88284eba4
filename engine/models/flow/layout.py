"""Recognising FLUX.1 and Anima, finding their parts, and reading sizes from the tensors' shapes."""

from dataclasses import replace
from pathlib import Path

from ...errors import TagloomError
from ...weights.listing import Shapes
from ..checkpoint import Checkpoint, Config, count_keys, part_configs, read_json
from ..part import Part, with_part
from ..sd.layout import VAE_TELLTALES, sized_clip, sized_vae
from ..sd.variants import Encoder
from .keys import flux_key

SCHNELL_TOKENS = 255  # without the end marker
CLIP_L = Encoder("text_encoder", "", "", pooled=True)
FLUX_VAE: Config = {  # where it differs from Stable Diffusion's
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
_CLASSES = {"FluxTransformer2DModel": "flux", "CosmosTransformer3DModel": "anima"}


def _flux(shapes: Shapes) -> Config:
    """Under the original names or under diffusers'."""

    def key(name: str) -> str:
        return name if "x_embedder.weight" in shapes else flux_key(name)

    width, inputs = shapes[key("x_embedder.weight")]
    (head,) = shapes[key("transformer_blocks.0.attn.norm_k.weight")]
    if key("proj_out.weight") not in shapes:  # a ControlNet has all but the last layer
        raise KeyError("proj_out.weight")
    return {
        "in_channels": inputs,
        "num_layers": count_keys(shapes, lambda n: key(f"transformer_blocks.{n}.norm1.linear.weight")),
        "num_single_layers": count_keys(shapes, lambda n: key(f"single_transformer_blocks.{n}.proj_mlp.weight")),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "joint_attention_dim": shapes[key("context_embedder.weight")][1],
        "pooled_projection_dim": shapes[key("time_text_embed.text_embedder.linear_1.weight")][1],
        "guidance_embeds": key("time_text_embed.guidance_embedder.linear_1.weight") in shapes,
        "axes_dims_rope": [head // 8, 7 * head // 16, 7 * head // 16],
    }


def _flux_vae(shapes: Shapes) -> Config:
    return sized_vae("sd15", shapes, FLUX_VAE["latent_channels"]) | FLUX_VAE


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


PARTS = {
    "flux": {
        "transformer": Part(
            "transformer",
            None,
            ("double_blocks.0.img_attn.norm.key_norm.scale", "transformer_blocks.0.attn.norm_added_k.weight"),
            _flux,
        ),
        "text_encoder": Part(
            "CLIP-L",
            "clip_file",
            ("text_model.encoder.layers.0.mlp.fc1.weight",),
            lambda shapes: sized_clip(CLIP_L, shapes),
        ),
        "text_encoder_2": Part("T5-XXL", "text_encoder_file", ("encoder.block.0.layer.0.SelfAttention.q.weight",), _t5),
        "vae": Part("VAE", "vae_file", VAE_TELLTALES, _flux_vae),
    },
    "anima": {
        "transformer": Part("transformer", None, ("blocks.0.adaln_modulation_mlp.1.weight",), _cosmos),
        "text_conditioner": Part("text adapter", None, ("blocks.0.norm_cross_attn.weight",), _conditioner),
        "text_encoder": Part("Qwen3", "text_encoder_file", ("layers.0.self_attn.q_norm.weight",), _qwen),
        "vae": Part(
            "Qwen-Image VAE",
            "vae_file",
            ("decoder.middle.0.residual.0.gamma",),
            lambda shapes: {"base_dim": shapes["encoder.conv1.weight"][0]},
        ),
    },
}


def describe_file(path: Path, shapes: Shapes) -> Checkpoint | None:
    """With the parts that this file holds."""
    for family, parts in PARTS.items():
        checkpoint = Checkpoint(str(path), path.name, family, 1024, 1, {}, tokenizer="t5")
        for name, part in parts.items():
            checkpoint = with_part(checkpoint, name, part, path, shapes) or checkpoint
        if all(part.setting or name in checkpoint.places for name, part in parts.items()):
            return _with_variant(checkpoint)
    return None


def folder_family(path: Path) -> str | None:
    config = path / "transformer" / "config.json"
    family = _CLASSES.get(read_json(config).get("_class_name", "")) if config.is_file() else None
    return None if family == "anima" and not (path / "text_conditioner").is_dir() else family


def describe_folder(path: Path, name: str) -> Checkpoint | None:
    if not (family := folder_family(path)):
        return None
    optional = [name for name, part in PARTS[family].items() if part.setting]
    configs = part_configs(path, PARTS[family], optional)
    return _with_variant(Checkpoint(str(path), name, family, 1024, 1, configs, tokenizer="t5"))


def _with_variant(checkpoint: Checkpoint) -> Checkpoint:
    """As in the hosts, a FLUX without a guidance embedding is schnell."""
    if checkpoint.family != "flux":
        return checkpoint
    config = checkpoint.configs["transformer"]
    if config.get("in_channels", 64) != 64:
        raise TagloomError("a Fill, Canny or Depth model", "Train on plain FLUX.1.", checkpoint.path)
    return replace(checkpoint, schnell=not config.get("guidance_embeds"))


def check_precision(fp16: bool) -> None:
    if fp16:
        raise TagloomError("This model overflows in fp16", "Use a card with bf16 (RTX 30 or later), or precision fp32.")


def check_text_widths(checkpoint: Checkpoint) -> None:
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
