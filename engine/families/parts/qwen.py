"""Qwen3 as a text encoder, and Qwen-Image's VAE: their sizes."""

from ...weights.listing import Shapes, count_keys
from ..checkpoint import Config
from ..part import Part

WAN_TELLTALE = "decoder.middle.0.residual.0.gamma"
QWEN_TELLTALE = "layers.0.self_attn.q_norm.weight"
_SIZES = (
    *("vocab_size", "num_hidden_layers"),
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
)


def sized_qwen(shapes: Shapes) -> Config:
    vocabulary, width = shapes["embed_tokens.weight"]
    (head,) = shapes["layers.0.self_attn.q_norm.weight"]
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


def _sized_vae(shapes: Shapes) -> Config:
    return {"base_dim": shapes["encoder.conv1.weight"][0]}


def flat_qwen_config(config: Config) -> Config:
    """The sizes in a diffusers folder's config, where a Qwen3-VL holds them one level down."""
    return {name: value for name, value in config.get("text_config", config).items() if name in _SIZES}


QWEN3 = Part("Qwen3", "text_encoder_file", (QWEN_TELLTALE,), sized_qwen, "model.", "qwen", sees=False)
QWEN3_VL = QWEN3._replace(title="Qwen3-VL", sees=True)
QWEN_IMAGE_VAE = Part("Qwen-Image VAE", "vae_file", (WAN_TELLTALE,), _sized_vae, usual_names="qwen.?image")


def blank_qwen(tiny: bool) -> Config:
    """Qwen3 4B. A tiny one is as deep, since models read its layers by number."""
    sizes = (16, 32, 4, 2, 8) if tiny else (2560, 9728, 32, 8, 128)
    return dict(zip(_SIZES, (151936, 36, *sizes), strict=True)) | {"rope_theta": 1e6}
