"""The keys that tools and library versions spell in several ways."""

import re

_SPELLINGS = [
    (re.compile(pattern), usual)
    for pattern, usual in (
        # CLIP in early SD 1 files, and as transformers 5 saves it.
        (r"(^|\.transformer\.)(?=embeddings\.|encoder\.layers\.|final_layer_norm\.)", r"\1text_model."),
        # T5's embedding has two names, and a file may hold either.
        (r"(^|\.)encoder\.embed_tokens\.weight$", r"\1shared.weight"),
        # FLUX as ComfyUI saves it.
        (r"(\.norm\.(?:query|key)_norm)\.weight$", r"\1.scale"),
        # A VAE whose attention was only half converted from diffusers' names.
        (r"(\.mid\.attn_1)\.(?:to_q|query)\.", r"\1.q."),
        (r"(\.mid\.attn_1)\.(?:to_k|key)\.", r"\1.k."),
        (r"(\.mid\.attn_1)\.(?:to_v|value)\.", r"\1.v."),
        (r"(\.mid\.attn_1)\.(?:to_out\.0|to_out|proj_attn)\.", r"\1.proj_out."),
        (r"(\.mid\.attn_1)\.group_norm\.", r"\1.norm."),
        # FLUX.2's own VAE holds these within its halves.
        (r"(^|\.)(?:encoder|decoder)\.((?:post_)?quant_conv\.)", r"\1\2"),
        # A VAE of an early diffusers.
        (r"(\.mid_block\.attentions\.0)\.query\.", r"\1.to_q."),
        (r"(\.mid_block\.attentions\.0)\.key\.", r"\1.to_k."),
        (r"(\.mid_block\.attentions\.0)\.value\.", r"\1.to_v."),
        (r"(\.mid_block\.attentions\.0)\.proj_attn\.", r"\1.to_out.0."),
        # A LoRA's factors, in peft and in diffusers before it.
        (r"(?:\.lora_A|\.lora_A\.default|[._]lora\.down)\.weight$", ".lora_down.weight"),
        (r"(?:\.lora_B|\.lora_B\.default|[._]lora\.up)\.weight$", ".lora_up.weight"),
    )
]


def usual_key(key: str) -> str:
    for pattern, usual in _SPELLINGS:
        if pattern.search(key):
            return pattern.sub(usual, key)
    return key
