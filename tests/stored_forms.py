"""Weights as other tools store them: in 8 bits, laid out as in ComfyUI's files, or under other names."""

import json
import re

import torch

LAYOUTS = ("old fp8", "fp8", "int8", "int8 by rows", "convrot", "convrot in metadata")
_GROUP = 16


def half_converted(tensors):
    """With the VAE's attention as linear layers under diffusers' names."""
    names = {"q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}
    found = {}
    for key, tensor in tensors.items():
        renamed = re.sub(r"(?<=attn_1\.)(q|k|v|proj_out)(?=\.)", lambda name: names[name[0]], key)
        found[renamed] = tensor if renamed == key else tensor.squeeze()
    return found


def as_tensor(declaration):
    return torch.tensor(list(json.dumps(declaration).encode()), dtype=torch.uint8)


def rotated(weight):
    """By the regular Hadamard matrix of order 16, which undoes itself."""
    four = torch.tensor([[1.0, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]])
    return weight @ torch.block_diag(*[torch.kron(four, four) / 4] * (weight.shape[1] // _GROUP))


def quantised(tensors, layout, prefix=""):
    """A file's tensors and metadata with the blocks' linear layers in 8 bits, and the plain tensors that they mean."""
    stored = dict(tensors)
    meant = dict(tensors)
    declarations = {}
    for key, weight in tensors.items():
        if not (key.startswith(prefix) and key.endswith(".weight") and "block" in key and weight.dim() == 2):
            continue
        if weight.shape[1] % _GROUP or "relative_attention" in key:
            continue
        layer = key.removesuffix(".weight")
        stored[key], scale, declarations[layer] = _narrowed(weight.float(), layout)
        stored[f"{layer}.scale_weight" if layout == "old fp8" else f"{layer}.weight_scale"] = scale
        meant[key] = stored[key].float() * scale
        if "convrot" in layout:
            meant[key] = rotated(meant[key])
    assert declarations
    metadata = {}
    if layout == "old fp8":
        stored[f"{prefix}scaled_fp8"] = torch.zeros(2).to(torch.float8_e4m3fn)
    elif "metadata" in layout:
        metadata["_quantization_metadata"] = json.dumps({"layers": declarations})
    else:
        stored |= {f"{layer}.comfy_quant": as_tensor(declaration) for layer, declaration in declarations.items()}
    return stored, metadata, meant


def _narrowed(weight, layout):
    declaration = {"full_precision_matrix_mult": True}  # or the host would round the layer's input too
    if "fp8" in layout:
        scale = weight.abs().max() / 448
        return (weight / scale).to(torch.float8_e4m3fn), scale, declaration | {"format": "float8_e4m3fn"}
    if "convrot" in layout:
        weight = rotated(weight)
        declaration |= {"convrot": True, "convrot_groupsize": _GROUP}
    largest = weight.abs().max() if layout == "int8" else weight.abs().amax(1, keepdim=True)
    scale = largest / 127
    return (weight / scale).round().to(torch.int8), scale, declaration | {"format": "int8_tensorwise"}
