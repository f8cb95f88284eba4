"""Reading weights, one at a time and with their scales applied. No file is mapped, so none takes address space."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..errors import TagloomError
from .header import TensorEntry, read_header
from .listing import Weight, Weights, check_readable

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def read_weight(weight: Weight, rows: range | None = None) -> Tensor:
    """All of it, or some of its rows. One with a scale comes in fp32, any other as it is stored."""
    check_readable([weight])
    tensor = _read(weight.path, weight.entry, rows)
    scale = weight.quantisation.scale
    if not scale:
        return tensor
    factors = _read(weight.path, scale).float().view(-1, *[1] * (tensor.dim() - 1))
    if rows and len(factors) > 1:
        factors = factors[rows.start : rows.stop]
    tensor = tensor.float() * factors
    group = weight.quantisation.rotation_group
    return _unrotated(tensor, group) if group else tensor


def read_weights(weights: Weights) -> dict[str, Tensor]:
    """Those that are stored in 8 bits come in fp16."""
    return {key: read_weight(weight).to(plain_dtype(weight)) for key, weight in weights.items()}


def stored_tensors(*paths: Path) -> Iterator[tuple[str, Tensor]]:
    """Exactly as the files hold them, in the order of their keys."""
    places = {key: (path, entry) for path in paths for key, entry in read_header(path).entries.items()}
    for key in sorted(places):
        yield key, _read(*places[key])


def plain_dtype(weight: Weight) -> torch.dtype:
    """The type that holds it without a scale."""
    dtype = _dtype(weight.path, weight.entry)
    quantised = dtype.itemsize == 1 and (dtype.is_floating_point or weight.quantisation.scale)
    return torch.float16 if quantised else dtype


def with_convolutional_attention(vae: dict[str, Tensor]) -> dict[str, Tensor]:
    """Hosts expect 1x1 convolutions under the original keys, where diffusers has linear layers."""
    linear = [key for key, tensor in vae.items() if ".mid.attn_1." in key and tensor.dim() == 2]
    return vae | {key: vae[key][..., None, None] for key in linear}


def _dtype(path: Path, entry: TensorEntry) -> torch.dtype:
    if entry.dtype not in DTYPES:
        raise TagloomError(f"holds numbers of the type {entry.dtype}", "Use its bf16, fp16 or fp8 version.", path)
    return DTYPES[entry.dtype]


def _read(path: Path, entry: TensorEntry, rows: range | None = None) -> Tensor:
    dtype = _dtype(path, entry)
    if not entry.size:
        return torch.empty(entry.shape, dtype=dtype)
    if rows:
        entry = _narrowed(entry, rows)
    data = torch.empty(entry.size, dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(entry.offset)
        if file.readinto(data.numpy().data) != entry.size:
            raise TagloomError("it changed while it was read", "Try again once it is whole.", path)
    return data.view(dtype).view(entry.shape)


def _narrowed(entry: TensorEntry, rows: range) -> TensorEntry:
    count = len(range(entry.shape[0])[rows.start : rows.stop])
    row_bytes = entry.size // entry.shape[0]
    return TensorEntry(entry.dtype, [count, *entry.shape[1:]], entry.offset + rows.start * row_bytes, count * row_bytes)


def _unrotated(weight: Tensor, group: int) -> Tensor:
    """ConvRot multiplies each group of columns by a regular Hadamard matrix, which is its own inverse."""
    smallest = 0.5 - torch.eye(4).flip(0)
    hadamard = smallest
    while len(hadamard) < group:
        hadamard = torch.kron(hadamard, smallest)
    return (weight.reshape(-1, group) @ hadamard).view_as(weight)
