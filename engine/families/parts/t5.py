"""T5's encoder: its sizes and its keys."""

from ...weights.listing import Shapes, count_keys
from ...weights.places import Place
from ..checkpoint import Config
from ..part import Part


def sized_t5(shapes: Shapes) -> Config:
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


def t5_place(name: str) -> Place:
    return Place("shared.weight" if name == "embed_tokens.weight" else f"encoder.{name}")


T5_XXL = Part(
    "T5-XXL", "text_encoder_file", ("encoder.block.0.layer.0.SelfAttention.q.weight",), sized_t5, usual_names="^t5"
)
