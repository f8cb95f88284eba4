"""Recognising FLUX.2 Klein, and reading its sizes from its tensors' shapes."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from ...errors import TagloomError
from ...settings.presets import Presets
from ...weights.listing import Shapes, count_keys
from ..checkpoint import Checkpoint, Config, read_json
from ..flow.qwen_spec import QwenFlowSpec
from ..flow.spec import FINE_TUNE, Fit
from ..part import Part
from ..parts.qwen import qwen_part
from ..parts.vae import VAE_TELLTALES, compare_vae, sized_vae
from .keys import flux2_place

_TELLTALES = ("double_stream_modulation_img.lin.weight", "double_stream_modulation_img.linear.weight")


def _flux2(shapes: Shapes) -> Config:
    """Under the original names or under diffusers'."""

    def key(name: str) -> str:
        return name if "x_embedder.weight" in shapes else flux2_place(name, 0).key

    width, _ = shapes[key("x_embedder.weight")]
    (head,) = shapes[key("transformer_blocks.0.attn.norm_k.weight")]
    return {
        "num_layers": count_keys(shapes, lambda n: key(f"transformer_blocks.{n}.ff.linear_in.weight")),
        "num_single_layers": count_keys(shapes, lambda n: key(f"single_transformer_blocks.{n}.attn.to_out.weight")),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "joint_attention_dim": shapes[key("context_embedder.weight")][1],
        "axes_dims_rope": [head // 4] * 4,
        "guidance_embeds": key("time_guidance_embed.guidance_embedder.linear_1.weight") in shapes,
    }


def flux2_vae_config(config: Config) -> Config:
    """From that of a VAE of Stable Diffusion's design."""
    return {name: value for name, value in config.items() if name != "scaling_factor"} | {"latent_channels": 32}


def _flux2_vae(shapes: Shapes) -> Config:
    if "bn.running_mean" not in shapes:
        raise KeyError("bn.running_mean")
    config = flux2_vae_config(sized_vae(1, shapes, 32))
    widths = config["block_out_channels"]
    decoder = [width * shapes["decoder.conv_in.weight"][0] // widths[-1] for width in widths]
    if decoder == widths:
        return config
    return config | {"decoder_block_out_channels": decoder}


def _not_klein(path: str | Path) -> TagloomError:
    return TagloomError("FLUX.2 dev, which Tagloom does not train", "Train on FLUX.2 Klein base.", path)


class Flux2Spec(QwenFlowSpec):
    name = "flux2"
    title = "FLUX.2 Klein"
    model = f"{__package__}.model:Flux2"
    blank = f"{__package__}.blank"
    host_clip_type = "FLUX2"
    transformer_class = "Flux2Transformer2DModel"
    distilled_names = r"klein.?\d+b|turbo|distill"
    base_model = "black-forest-labs/FLUX.2-klein-base-4B or -9B, of the same size"
    presets = Presets(
        FINE_TUNE | {"learning_rate": 1e-6}, {"learning_rate": 1e-4}, {"sample_steps": 50, "sample_cfg": 4}
    )
    PARTS: ClassVar = {
        "transformer": Part("transformer", None, _TELLTALES, _flux2),
        "text_encoder": qwen_part("Qwen3 (4B for Klein 4B, 8B for Klein 9B)", layers_read=27),
        "vae": Part(
            "FLUX.2 VAE", "vae_file", VAE_TELLTALES, _flux2_vae, compare=partial(compare_vae, any_decoder=True)
        ),
    }
    fits = (Fit("text_encoder", "hidden_size", "transformer", "joint_attention_dim", layers=3),)

    def owns_folder(self, path: Path) -> bool:
        owns = super().owns_folder(path)
        if owns and read_json(path / "transformer" / "config.json").get("guidance_embeds", True):
            raise _not_klein(path)
        return owns

    def variant_of(self, checkpoint: Checkpoint) -> str:
        if checkpoint.configs["transformer"]["guidance_embeds"]:
            raise _not_klein(checkpoint.path)
        return ""
