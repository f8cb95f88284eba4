"""How each weight of a file is quantised. Tagloom reads fp8 and int8, with one scale for a tensor or for each row."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import TagloomError
from .header import ITEM_BYTES, Header, TensorEntry

# Keys that only say how a weight is stored. Inputs' scales matter only where the inputs are quantised too.
_BOOKKEEPING = re.compile(r"(^|\.)(scaled_fp8|comfy_quant|scale_input|input_scale|\w*scale_weight|\w*weight_scale)$")
_READABLE = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")  # of the formats that ComfyUI declares
_UNKNOWN = "an unknown format"
# Keys that give away a format which declares itself nowhere.
_TELLTALES = {
    "nf4": r"\.quant_state\.bitsandbytes__nf4",
    "fp4": r"\.quant_state\.bitsandbytes__fp4",
    "bitsandbytes' int8": r"\.SCB",
    "nvfp4": r"\.weight_scale_2",
    "fp8 with block scales": r"\.weight_scale_inv",
    "4 bits (SVDQuant, GPTQ or AWQ)": r"\.qweight",
    "quanto's format": r"\.weight\._data",
    "torchao's format": r"\._weight_qdata",
}
_ANY_TELLTALE = re.compile(f"({'|'.join(_TELLTALES.values())})$")


class Quantisation(NamedTuple):
    scale: TensorEntry | None = None
    rotation_group: int = 0  # the columns that ConvRot rotated together
    unreadable: str = ""  # the name of a format that Tagloom does not read


def quantisations(path: Path, header: Header) -> dict[str, Quantisation]:
    """For each key that is more than bookkeeping."""
    declared = _declarations(path, header)
    layers: dict[str, dict[str, TensorEntry]] = {}
    for key, entry in header.entries.items():
        layers.setdefault(key.rpartition(".")[0], {})[key] = entry
    found = {}
    for layer, entries in layers.items():
        of_layer = _layer_quantisations(entries, _declaration(declared, layer))
        found.update(of_layer)
    return found


def _layer_quantisations(entries: dict[str, TensorEntry], declaration: dict[str, Any]) -> dict[str, Quantisation]:
    found = {}
    scales = {key for key in entries if key.endswith(("scale_weight", "weight_scale"))}
    for key, entry in entries.items():
        if _BOOKKEEPING.search(key):
            continue
        if _ANY_TELLTALE.search(key):
            name = next(name for name, telltale in _TELLTALES.items() if re.search(telltale, key))
            found[key] = Quantisation(unreadable=name)
        elif key.endswith("weight"):
            own = scales & {f"{key}_scale", key.removesuffix("weight") + "scale_weight"}
            scales -= own
            found[key] = _quantisation(entry, entries[min(own)] if own else None, declaration)
        else:
            found[key] = Quantisation()
    # Beside a narrow weight, any tensor that is not understood may be a scale or a zero point.
    narrow = any(key.endswith(".weight") and ITEM_BYTES.get(entry.dtype) == 1 for key, entry in entries.items())
    strangers = {key for key in found if narrow and not key.endswith(("weight", "bias")) and not found[key].unreadable}
    return found | dict.fromkeys(scales | strangers, Quantisation(unreadable=_UNKNOWN))


def _quantisation(weight: TensorEntry, scale: TensorEntry | None, declaration: dict[str, Any]) -> Quantisation:
    declared = declaration.get("format")
    if declared and declared not in _READABLE:
        return Quantisation(unreadable=str(declared))
    if weight.dtype not in ITEM_BYTES or weight.dtype == "U8":
        return Quantisation(unreadable=_UNKNOWN)
    if not scale:
        return Quantisation(unreadable="integers without scales" if weight.dtype.startswith("I") else "")
    if scale.dtype in ("U8", "F8_E8M0"):
        return Quantisation(unreadable="mxfp8")
    for_each_row = scale.shape[:1] == weight.shape[:1] and math.prod(scale.shape[1:]) == 1
    if math.prod(scale.shape) > 1 and not for_each_row:
        return Quantisation(unreadable="8 bits with block scales")
    if not declaration.get("convrot"):
        return Quantisation(scale)
    group = declaration.get("convrot_groupsize", 256)
    if group not in (4, 16, 64, 256, 1024, 4096) or weight.shape[-1] % group:
        return Quantisation(unreadable=f"ConvRot with groups of {group}")
    return Quantisation(scale, group)


def _declarations(path: Path, header: Header) -> dict[str, dict[str, Any]]:
    """What ComfyUI's files say of each layer, in a tensor of JSON or in the metadata."""
    declared = {}
    try:
        with path.open("rb") as file:
            for key, entry in header.entries.items():
                if key.endswith(".comfy_quant"):
                    file.seek(entry.offset)
                    declared[key.removesuffix(".comfy_quant")] = json.loads(file.read(entry.size))
        declared |= json.loads(header.metadata.get("_quantization_metadata", "{}")).get("layers", {})
        return {layer: _flattened(declaration) for layer, declaration in declared.items()}
    except (ValueError, TypeError, AttributeError):
        raise TagloomError("its notes on quantisation are damaged", "Download it again.", path) from None


def _flattened(declaration: Any) -> dict[str, Any]:
    if isinstance(declaration, str):
        return {"format": declaration}
    return dict(declaration.get("params") or {}) | declaration


def _declaration(declared: dict[str, dict[str, Any]], layer: str) -> dict[str, Any]:
    """The metadata may name the denoiser's layers without their prefix."""
    unprefixed = re.sub(r"^(model\.diffusion_model|net)\.", "", layer)
    return declared.get(layer) or declared.get(unprefixed) or {}


def unreadable_error(formats: set[str], path: Path) -> TagloomError:
    name = min(formats - {_UNKNOWN}, default=_UNKNOWN)
    remedy = "Use its bf16, fp16 or fp8 version."
    return TagloomError(f"quantised to {name}, which Tagloom does not read", remedy, path)
