"""Where each diffusers tensor of Krea 2 lies in a file of the original layout."""

from ...weights.places import Place, renamed

_NAMES = {
    "img_in": "first",
    "time_embed.linear_1": "tmlp.0",
    "time_embed.linear_2": "tmlp.2",
    "time_mod_proj": "tproj.1",
    "txt_in.norm.weight": "txtmlp.0.scale",
    "txt_in.linear_1": "txtmlp.1",
    "txt_in.linear_2": "txtmlp.3",
    "text_fusion": "txtfusion",
    "transformer_blocks": "blocks",
    "final_layer.scale_shift_table": "last.modulation.lin",
    "final_layer.norm.weight": "last.norm.scale",
    "final_layer": "last",
    "scale_shift_table": "mod.lin",
    "norm1.weight": "prenorm.scale",
    "norm2.weight": "postnorm.scale",
    "to_gate": "gate",
    "to_out.0": "wo",
    "ff": "mlp",
    **{f"to_{letter}": f"w{letter}" for letter in "qkv"},
    **{f"norm_{letter}.weight": f"qknorm.{letter}norm.scale" for letter in "qk"},
}


def krea2_place(name: str) -> Place:
    key = renamed(name, _NAMES)
    return Place(key, flat=key.endswith(".mod.lin"))
