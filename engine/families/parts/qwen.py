"""Qwen3 as a text encoder, and Qwen-Image's VAE: their sizes."""

from ...weights.listing import Shapes, count_keys
from ..checkpoint import Config
from ..part import Part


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


QWEN3 = Part("Qwen3", "text_encoder_file", ("layers.0.self_attn.q_norm.weight",), sized_qwen, host_prefix="model.")
QWEN_IMAGE_VAE = Part("Qwen-Image VAE", "vae_file", ("decoder.middle.0.residual.0.gamma",), _sized_vae)
