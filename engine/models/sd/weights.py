"""Reading a checkpoint's tensors under diffusers' names, and writing a single file with trained ones laid over."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...errors import TagloomError
from ..checkpoint import Checkpoint, weight_files
from .keys import current_key, current_name, slot
from .variants import VARIANTS

Tensors = dict[str, Tensor]


def read_part(checkpoint: Checkpoint, part: str, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    path = Path(checkpoint.path)
    try:
        if path.is_dir():
            stored = _folder_part(path, part)
            yield from ((name, stored[name]) for name in names)
            return
        with safe_open(str(path), "pt") as file:
            keys = {current_key(key): key for key in file.keys()}  # noqa: SIM118
            for name in names:
                place = slot(checkpoint, part, name)
                if place.transposed and place.key not in keys:  # as ComfyUI's own checkpoints may have it
                    yield name, file.get_tensor(keys[f"{place.key}.weight"])
                    continue
                tensor = file.get_tensor(keys[place.key])
                if place.third is not None:
                    tensor = tensor.chunk(3)[place.third]
                yield name, tensor.T if place.transposed else tensor.flatten(1) if place.as_convolution else tensor
    except KeyError as error:
        raise TagloomError(
            f"{path}: the {part} lacks {error}. Use a complete checkpoint of the usual layout."
        ) from None


def write_single_file(
    checkpoint: Checkpoint, trained: dict[str, Tensors], markers: set[str] | None, path: Path, metadata: dict[str, str]
) -> None:
    """Tensors keep the type they were stored in. `markers` replace `v_pred` and `ztsnr`; None leaves those alone."""
    source = Path(checkpoint.path)
    if source.is_dir():
        tensors = _folder_as_single_file(checkpoint)
    else:
        # Averaged weights from the original training would be stale, and some tools prefer them.
        tensors = {key: tensor for key, tensor in load_file(source).items() if not key.startswith("model_ema.")}
    keys = {current_key(key): key for key in tensors}
    for part, named in trained.items():
        for key, tensor in _placed(checkpoint, part, named).items():
            if key not in keys:
                key, tensor = f"{key}.weight", tensor.T.contiguous()  # the other spelling of the projection
            old = tensors[keys[key]]
            tensors[keys[key]] = tensor.to("cpu", old.dtype if old.element_size() > 1 else torch.float16)
    if markers is not None:
        tensors = {key: tensor for key, tensor in tensors.items() if key not in ("v_pred", "ztsnr")}
        tensors |= {marker: torch.zeros(0) for marker in markers}
    save_file(tensors, path, metadata)


def _folder_part(path: Path, part: str) -> Tensors:
    files = weight_files(path / part)
    return {current_name(part, name): tensor for file in files for name, tensor in load_file(file).items()}


def _placed(checkpoint: Checkpoint, part: str, named: Tensors) -> Tensors:
    pieces: dict[str, dict[int, Tensor]] = {}
    for name, tensor in named.items():
        place = slot(checkpoint, part, name)
        tensor = tensor.T if place.transposed else tensor[..., None, None] if place.as_convolution else tensor
        pieces.setdefault(place.key, {})[place.third or 0] = tensor.detach().contiguous()
    return {key: torch.cat([t[0], t[1], t[2]]) if len(t) > 1 else t[0] for key, t in pieces.items()}


def _folder_as_single_file(checkpoint: Checkpoint) -> Tensors:
    tensors: Tensors = {}
    for part in ("unet", "vae"):
        tensors |= _placed(checkpoint, part, _folder_part(Path(checkpoint.path), part))
    for encoder in VARIANTS[checkpoint.family].encoders:
        named = _folder_part(Path(checkpoint.path), encoder.part)
        if encoder.open_clip:
            named.pop("text_model.embeddings.position_ids", None)
        if checkpoint.family == "sd2":
            named |= _unread_sd2_tensors(named, checkpoint.configs[encoder.part]["num_hidden_layers"])
        tensors |= _placed(checkpoint, encoder.part, named)
        if encoder.open_clip:
            tensors[f"{encoder.prefix}logit_scale"] = torch.tensor(100.0).log()
    return tensors


def _unread_sd2_tensors(named: Tensors, layers: int) -> Tensors:
    """Hosts expect a last layer and a projection that they never read and that diffusers folders leave out."""
    last, unread = f".layers.{layers - 1}.", f".layers.{layers}."
    filler = {name.replace(last, unread): tensor.clone() for name, tensor in named.items() if last in name}
    norm = named["text_model.final_layer_norm.weight"]
    return filler | {"text_projection.weight": torch.eye(len(norm), dtype=norm.dtype)}
