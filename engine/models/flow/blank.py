"""FLUX.1 and Anima with random weights, for the demo, the tests and the benchmarks."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ...captions.tokenizer import bundled, qwen_vocabulary
from ..checkpoint import Config
from ..sd.blank import write_merges, write_tokenizer
from ..sd.variants import clip_config, vae_config
from .layout import CLIP_L, FLUX_VAE

_CLASSES = {
    "flux": {
        "transformer": "FluxTransformer2DModel",
        "vae": "AutoencoderKL",
        "text_encoder": "CLIPTextModel",
        "text_encoder_2": "T5EncoderModel",
    },
    "anima": {
        "transformer": "CosmosTransformer3DModel",
        "text_conditioner": "AnimaTextConditioner",
        "vae": "AutoencoderKLQwenImage",
        "text_encoder": "Qwen3Model",
    },
}


def blank_configs(family: str, tiny: bool) -> dict[str, Config]:
    def sized(**pairs: tuple[Any, Any]) -> Config:
        """Each is a real and a tiny value."""
        return {name: pair[tiny] for name, pair in pairs.items()}

    if family == "flux":
        flux = sized(
            num_layers=(19, 1), num_single_layers=(38, 2), attention_head_dim=(128, 32), num_attention_heads=(24, 2)
        )
        flux |= sized(
            joint_attention_dim=(4096, 16), pooled_projection_dim=(768, 32), axes_dims_rope=([16, 56, 56], [4, 14, 14])
        )
        t5 = sized(d_model=(4096, 16), d_ff=(10240, 32), d_kv=(64, 8), num_heads=(64, 2), num_layers=(24, 1))
        vae = vae_config("sd15", (32,) * 4, 1) if tiny else vae_config("sd15", (128, 256, 512, 512), 2)
        return {
            "transformer": flux | {"in_channels": 64, "guidance_embeds": True},
            "vae": vae | FLUX_VAE,
            "text_encoder": clip_config(CLIP_L, *((32, 2, 64) if tiny else (768, 12, 3072))),
            "text_encoder_2": t5 | {"vocab_size": 32128, "feed_forward_proj": "gated-gelu"},
        }
    cosmos = sized(
        num_attention_heads=(16, 2), attention_head_dim=(128, 24), num_layers=(28, 2), text_embed_dim=(1024, 32)
    )
    qwen = sized(hidden_size=(1024, 16), intermediate_size=(3072, 32), num_hidden_layers=(28, 2), head_dim=(128, 8))
    qwen |= sized(num_attention_heads=(16, 4), num_key_value_heads=(8, 2))
    conditioner = sized(source_dim=(1024, 16), target_dim=(1024, 32), model_dim=(1024, 32), num_layers=(6, 1))
    return {
        "transformer": cosmos
        | sized(adaln_lora_dim=(256, 8))
        | {"rope_scale": [1.0, 4.0, 4.0], "extra_pos_embed_type": None},
        "text_conditioner": conditioner | sized(num_attention_heads=(16, 2)) | {"target_vocab_size": 32128},
        "vae": sized(base_dim=(96, 8)),
        "text_encoder": qwen | {"vocab_size": 151936, "rope_theta": 1e6},
    }


def write_blank_model(
    folder: Path, family: str, configs: dict[str, Config], dtype: torch.dtype = torch.float32
) -> None:
    """A diffusers folder."""
    index: Config = {"_class_name": "FluxPipeline", "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for part, name in _CLASSES[family].items():
            kind = getattr(library := transformers if part.startswith("text_encoder") else diffusers, name)
            network = kind(**configs[part]) if library is diffusers else kind(kind.config_class(**configs[part]))
            torch.nn.Module.to(network, dtype).save_pretrained(folder / part, safe_serialization=True)
            index[part] = [library.__name__, name]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=family == "flux")
    scheduler.save_pretrained(folder / "scheduler")
    (t5 := folder / ("tokenizer_2" if family == "flux" else "t5_tokenizer")).mkdir()
    (t5 / "tokenizer.json").write_text(bundled("t5/tokenizer.json"), encoding="utf-8")
    (t5 / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 512}), encoding="utf-8")
    if family == "flux":
        write_tokenizer(folder / "tokenizer", "<|endoftext|>")
        index |= {"tokenizer": ["transformers", "CLIPTokenizer"], "tokenizer_2": ["transformers", "T5TokenizerFast"]}
        (folder / "model_index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    else:
        vocabulary, merges = qwen_vocabulary()
        write_merges(folder / "tokenizer", vocabulary | {"<|endoftext|>": len(vocabulary)}, merges, {})
