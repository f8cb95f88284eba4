"""Where each diffusers tensor of Z-Image lies in a file of the original layout."""

import re

from ...weights.places import Place, renamed

_NAMES = {
    "all_x_embedder.2-1": "x_embedder",
    "all_final_layer.2-1": "final_layer",
    "to_out.0": "out",
    "norm_q": "q_norm",
    "norm_k": "k_norm",
}


def z_image_place(name: str, width: int) -> Place:
    if projection := re.fullmatch(r"(.+)\.to_([qkv])\.weight", name):
        return Place(f"{projection[1]}.qkv.weight", "qkv".index(projection[2]) * width)
    return Place(renamed(name, _NAMES))
