"""Where each diffusers tensor of Anima lies in a file of the original layout."""

from ...weights.places import renamed

_NAMES = {
    "transformer_blocks": "blocks",
    "time_embed.t_embedder": "t_embedder.1",
    "time_embed.norm": "t_embedding_norm",
    "patch_embed.proj": "x_embedder.proj.1",
    "proj_out": "final_layer.linear",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "output_proj",
    "ff.net.0.proj": "mlp.layer1",
    "ff.net.2": "mlp.layer2",
    **{f"to_{letter}": f"{letter}_proj" for letter in "qkv"},
    **{f"norm_{letter}": f"{letter}_norm" for letter in "qk"},
    **{
        f"{norm}.linear_{number}": f"{modulation}.{number}"
        for number in (1, 2)
        for norm, modulation in (
            ("norm1", "adaln_modulation_self_attn"),
            ("norm2", "adaln_modulation_cross_attn"),
            ("norm3", "adaln_modulation_mlp"),
            ("norm_out", "final_layer.adaln_modulation"),
        )
    },
}


def anima_key(name: str) -> str:
    return renamed(name, _NAMES)
