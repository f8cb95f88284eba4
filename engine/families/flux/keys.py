"""Where each diffusers tensor of FLUX lies in a file of the original layout."""

import re

from ...weights.places import Place, renamed

Stacks = dict[str, list[str]]
_OUTSIDE = {
    "time_text_embed.timestep_embedder": "time_in",
    "time_text_embed.text_embedder": "vector_in",
    "time_text_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "context_embedder": "txt_in",
    "x_embedder": "img_in",
    "proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
}
# A block's layers: each original name, with the layers that are stacked under it.
DOUBLE = {
    "img_mod.lin": ["norm1.linear"],
    "txt_mod.lin": ["norm1_context.linear"],
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "img_attn.norm.query_norm": ["attn.norm_q"],
    "img_attn.norm.key_norm": ["attn.norm_k"],
    "txt_attn.norm.query_norm": ["attn.norm_added_q"],
    "txt_attn.norm.key_norm": ["attn.norm_added_k"],
    "img_attn.proj": ["attn.to_out.0"],
    "txt_attn.proj": ["attn.to_add_out"],
    "img_mlp.0": ["ff.net.0.proj"],
    "img_mlp.2": ["ff.net.2"],
    "txt_mlp.0": ["ff_context.net.0.proj"],
    "txt_mlp.2": ["ff_context.net.2"],
}
SINGLE = {
    "modulation.lin": ["norm.linear"],
    "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
    "linear2": ["proj_out"],
    "norm.query_norm": ["attn.norm_q"],
    "norm.key_norm": ["attn.norm_k"],
}


def flux_place(name: str, width: int, double: Stacks = DOUBLE, singles: Stacks = SINGLE) -> Place:
    block = re.fullmatch(r"(single_)?transformer_blocks\.(\d+)\.(.+)\.(\w+)", name)
    if not block:
        return Place(renamed(name, _OUTSIDE), swapped=name.startswith("norm_out."))
    single, number, layer, kind = block.groups()
    layers = singles if single else double
    original, stacked = next(entry for entry in layers.items() if layer in entry[1])
    if original.endswith("_norm"):
        kind = "scale"
    key = f"{single or 'double_'}blocks.{number}.{original}.{kind}"
    if len(stacked) > 1:
        return Place(key, stacked.index(layer) * width)
    return Place(key)


def flux_key(name: str) -> str:
    return flux_place(name, 0).key
