"""CLIP text encoding as the hosts do it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

from ...captions.limit import NO_TOKEN
from ...captions.tokenizer import END, START
from ..checkpoint import Config
from .clip import Encoder


class ClipEncoder(nn.Module):
    """transformers' layers, up to the last one that is read.

    The forward pass is ours because transformers' own waits for the device to build its mask in some versions,
    has no SDPA in others, and always runs every layer.
    """

    def __init__(self, encoder: Encoder, config: Config, depth: int, normalised: bool) -> None:
        super().__init__()
        self.pad = 0 if encoder.open_clip else END
        self.depth = depth
        self.normalised = normalised
        whole = CLIPTextModelWithProjection(CLIPTextConfig.from_dict(config))
        self.text_model = whole.text_model
        self.text_projection = whole.text_projection if encoder.pooled else None
        del self.text_model.embeddings.position_ids
        if not encoder.pooled:
            del self.text_model.encoder.layers[depth:]
            if not normalised:
                del self.text_model.final_layer_norm

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """From ids [batch, chunks, 75] to states [batch, chunks * 77, width] and the first chunk's pooled output."""
        batch, chunks, _ = tokens.shape
        ids = functional.pad(functional.pad(tokens.flatten(0, 1), (1, 0), value=START), (0, 1), value=NO_TOKEN)
        filled = ids != NO_TOKEN
        ends = ~filled & filled.roll(1, dims=1)
        ids = ids.masked_fill(~filled, self.pad).masked_fill(ends, END)
        text = self.text_model
        positions = torch.arange(ids.shape[1], device=ids.device)
        x = text.embeddings.token_embedding(ids) + text.embeddings.position_embedding(positions)
        for number, layer in enumerate(text.encoder.layers, 1):
            x = x + _attend(layer.self_attn, layer.layer_norm1(x))
            x = x + layer.mlp(layer.layer_norm2(x))
            if number == self.depth:
                states = text.final_layer_norm(x) if self.normalised else x
        pooled = None
        if self.text_projection is not None:
            pooled = self.text_projection(text.final_layer_norm((x * ends[..., None]).sum(1)[::chunks]))
        return states.reshape(batch, -1, states.shape[-1]), pooled


def _attend(attention: Any, x: Tensor) -> Tensor:
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (project(x).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for project in projections)
    return attention.out_proj(
        functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    )
