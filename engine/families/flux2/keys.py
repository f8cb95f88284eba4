"""Where each diffusers tensor of FLUX.2 lies in a file of the original layout: mostly where FLUX.1's does."""

from ...weights.places import Place, renamed
from ..flux.keys import DOUBLE, SINGLE, flux_place

_OUTSIDE = {
    "time_guidance_embed": "time_text_embed",
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
}
_DOUBLE = DOUBLE | {
    "img_mlp.0": ["ff.linear_in"],
    "img_mlp.2": ["ff.linear_out"],
    "txt_mlp.0": ["ff_context.linear_in"],
    "txt_mlp.2": ["ff_context.linear_out"],
}
_SINGLE = SINGLE | {"linear1": ["attn.to_qkv_mlp_proj"], "linear2": ["attn.to_out"]}


def flux2_place(name: str, width: int) -> Place:
    return flux_place(renamed(name, _OUTSIDE), width, _DOUBLE, _SINGLE)
