"""Z-Image's blocks: diffusers' layers and mathematics, at fixed shapes and with less kept for the backward pass."""

from typing import Any

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor
from torch.nn import functional

from ..parts.layers import (
    QKV,
    Rotation,
    attend,
    in_heads,
    like_an_output,
    project,
    project_each,
    rms_norm,
    scaled_rms_norm,
    swiglu,
)
from ..parts.positions import rotated, rotation_at

GATED = ("w1", "w3")
_MULTIPLE = 32  # the text and the picture are each filled up to one, with a learned token


def z_image_forward(network: Any, patches: Tensor, positions: Tensor, time: Tensor, text: dict[str, Tensor]) -> Tensor:
    """`patches` are [batch, token, channels]. Its time runs from 0 for noise to 1."""
    batch, count, _ = patches.shape
    waves = get_timestep_embedding(1000 * time, network.t_embedder.frequency_embedding_size, True, 0)
    time = network.t_embedder.mlp(waves.to(patches.dtype))

    def rotation(places: Tensor) -> Rotation:
        return rotation_at(places, network.config.axes_dims, network.config.rope_theta, patches.dtype)

    lengths = (text["mask"].sum(1, keepdim=True) + _MULTIPLE - 1) // _MULTIPLE * _MULTIPLE
    numbers = torch.arange(1, text["mask"].shape[1] + 1, device=patches.device).expand(batch, -1)
    mask = (numbers <= lengths)[:, None, None]
    of_words = functional.pad(numbers[..., None].float(), (0, 2))
    words = network.cap_embedder[1](rms_norm(network.cap_embedder[0], text["states"].to(patches.dtype)))
    words = torch.where(text["mask"][..., None], words, network.cap_pad_token.to(words.dtype))
    turns = rotation(of_words)
    for block in network.context_refiner:
        words = block(words, turns, mask)

    spare = -count % _MULTIPLE
    of_image = functional.pad(positions + functional.pad(lengths[..., None] + 1, (0, 2)), (0, 0, 0, spare))
    x = network.all_x_embedder["2-1"](patches)
    x = torch.cat([x, network.x_pad_token.to(x.dtype).expand(batch, spare, -1)], 1)
    turns = rotation(of_image)
    for block in network.noise_refiner:
        x = block(x, turns, None, time)

    mask = functional.pad(mask, (x.shape[1], 0), value=True)
    turns = rotation(torch.cat([of_image, of_words], 1))
    x = like_an_output(torch.cat([x, words], 1))
    for block in network.layers:
        x = block(x, turns, mask, time)
    return network.all_final_layer["2-1"](x[:, :count], time)


def z_image_block(block: Any, x: Tensor, rotation: Rotation, mask: Tensor | None, time: Tensor | None = None) -> Tensor:
    """The text's own blocks get no time."""
    scale = block.attention_norm1.weight.to(x.dtype)
    mlp_scale = block.ffn_norm1.weight.to(x.dtype)
    gate = block.attention_norm2.weight.to(x.dtype)
    mlp_gate = block.ffn_norm2.weight.to(x.dtype)
    if time is not None:
        modulation = block.adaLN_modulation(time)[:, None].chunk(4, -1)
        scale = scale * (1 + modulation[0])
        gate = gate * modulation[1].tanh()
        mlp_scale = mlp_scale * (1 + modulation[2])
        mlp_gate = mlp_gate * modulation[3].tanh()
    attention = block.attention
    parts = project_each(attention, QKV, scaled_rms_norm, x, scale)
    query, key, value = (in_heads(part, attention.heads) for part in parts)
    query = rotated(rms_norm(attention.norm_q, query), rotation)
    key = rotated(rms_norm(attention.norm_k, key), rotation)
    x = x + scaled_rms_norm(attention.to_out[0](attend(query, key, value, mask)), gate)
    hidden = project_each(block.feed_forward, GATED, scaled_rms_norm, x, mlp_scale)
    return x + scaled_rms_norm(project(block.feed_forward.w2, swiglu, *hidden), mlp_gate)
