"""From what the user typed to a checkpoint, or to a message that says what the file is instead."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

from ..errors import TagloomError
from ..files import cache_folder, typed_path
from ..processes import run_apart
from .checkpoint import Checkpoint, read_header
from .flow import layout as flow
from .sd.layout import describe_file, describe_folder

_WANTED = "Give a checkpoint of SD 1.x, SD 2.x, SDXL, FLUX.1 or Anima, a diffusers folder, or a Hugging Face name."
_PICKLES = (".ckpt", ".pt", ".pth", ".bin")


def find_checkpoint(model: str | None) -> Checkpoint:
    if not model:
        raise TagloomError(f"No model is set. {_WANTED}")
    path = typed_path(model)
    if path.is_dir():
        return _folder(path, path.name)
    if path.is_file():
        return _file(path)
    if not _is_hub_name(model):
        raise TagloomError(f"{path}: no such model. {_WANTED}")
    return _folder(_download(model), model)


def peek_checkpoint(model: str | None) -> Checkpoint | None:
    """None where finding it would take a download or a conversion."""
    path = typed_path(model or "")
    return find_checkpoint(model) if model and path.exists() and path.suffix.lower() not in _PICKLES else None


def tokenizer_of(model: str) -> str:
    """Found without fetching or converting any weights."""
    path = typed_path(model)
    if path.is_file() and path.suffix.lower() in _PICKLES:
        return "clip"
    if path.exists() or not _is_hub_name(model):
        return find_checkpoint(model).tokenizer
    return "t5" if flow.folder_family(_download(model, weights=False)) else "clip"


def _is_hub_name(model: str) -> bool:
    path = typed_path(model)
    looks_local = path.suffix in (".safetensors", *_PICKLES) or path.parent.is_dir()
    return not looks_local and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model))


def _file(path: Path) -> Checkpoint:
    pickled = path.suffix.lower() in _PICKLES
    shapes, metadata = read_header(readable := _converted(path) if pickled else path)
    if any(re.search(r"lora_(up|down|A|B)\b", key) for key in shapes):
        raise TagloomError(f"{path}: a LoRA, not a checkpoint. Give the base model that it is used with.")
    if checkpoint := describe_file(path, shapes, metadata) or (not pickled and flow.describe_file(path, shapes)):
        return replace(checkpoint, path=str(readable), pickle=str(path)) if pickled else checkpoint
    raise TagloomError(f"{path}: not a checkpoint of a model that Tagloom trains. {_WANTED}")


def _converted(path: Path) -> Path:
    """A .safetensors copy in the cache, named by the content."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    target = cache_folder() / "checkpoints" / digest.hexdigest()[:32] / "model.safetensors"
    if not target.exists():
        run_apart("convert", path, target)
    return target


def _folder(path: Path, name: str) -> Checkpoint:
    if checkpoint := describe_folder(path, name) or flow.describe_folder(path, name):
        return checkpoint
    raise TagloomError(f"{path}: not a diffusers folder of a model that Tagloom trains. {_WANTED}")


def _download(name: str, weights: bool = True) -> Path:
    from huggingface_hub import snapshot_download

    # Repositories hold the same weights in several forms. Fetch one: the plain one, else fp16.
    patterns = ["*.json", "*/diffusion_pytorch_model.safetensors", "*/model.safetensors", "*/*model-0*.safetensors"]
    try:
        if not weights:
            return Path(snapshot_download(name, allow_patterns=["*/config.json"]))
        folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["safety_checker/*"]))
        parts = [config.parent for config in folder.glob("*/config.json")]
        if lacking := [f"{part.name}/*.fp16.safetensors" for part in parts if not any(part.glob("*.safetensors"))]:
            snapshot_download(name, revision=folder.name, allow_patterns=lacking)
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library it uses
        raise TagloomError(
            f"'{name}' is no file or folder here, and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and your connection."
        ) from None
    return folder
