"""From what the user typed to a checkpoint, or to a message that says what the file is instead."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

from ..cache import COPY_MARK
from ..errors import TagloomError
from ..families.checkpoint import Checkpoint, untrainable
from ..families.spec import FamilySpec
from ..families.table import FAMILIES
from ..files import cache_folder, typed_path
from ..jobs.kind import JobKind
from ..jobs.running import run_job
from ..settings.tokenizers import DEFAULT_TOKENIZER
from ..weights.header import read_header
from ..weights.listing import Shapes, check_readable, has_scales, list_weights, shapes_of
from .hub import download_configs, download_model

_PICKLES = (".ckpt", ".pt", ".pth", ".bin")
_CONVERTING = JobKind("converting a checkpoint", "tagloom.engine.weights.pickles:convert")
_REPLACEABLE = ("text_encoders.", "vae.", "first_stage_model.")  # a setting may name another file for these
# A piece of a key, for models that are easily taken for one of ours.
_OTHER_MODELS = {
    "distilled_guidance_layer.": "Chroma",
    "cap_embedder.": "Lumina 2",
    "joint_blocks.": "Stable Diffusion 3",
    "controlnet_": "a ControlNet",
    "input_hint_block.": "a ControlNet",
    "adaln_modulation_mlp.": "Cosmos, or Anima without its text adapter",
}


def find_checkpoint(model: str | None) -> Checkpoint:
    if not model:
        raise TagloomError(f"No model is set. {_wanted()}")
    path = typed_path(model)
    if path.is_dir():
        return _folder(path, path.name)
    if path.is_file():
        return _file(path)
    if not _is_hub_name(model):
        raise TagloomError(f"{path}: no such model. {_wanted()}")
    if family := _folder_family(configs := download_configs(model)):  # either may refuse before weights are fetched
        family.refuse_distilled(model, configs)
    return _folder(download_model(model), model)


def peek_checkpoint(model: str | None) -> Checkpoint | None:
    """None where finding it would take a download or a conversion."""
    path = typed_path(model or "")
    if model and path.exists() and path.suffix.lower() not in _PICKLES:
        return find_checkpoint(model)
    return None


def tokenizer_of(model: str) -> str:
    """Found without fetching or converting any weights."""
    path = typed_path(model)
    if path.is_file() and path.suffix.lower() in _PICKLES:
        return DEFAULT_TOKENIZER
    if path.exists() or not _is_hub_name(model):
        return find_checkpoint(model).tokenizer
    family = _folder_family(download_configs(model))
    return family.tokenizer if family else DEFAULT_TOKENIZER


def _is_hub_name(model: str) -> bool:
    path = typed_path(model)
    looks_local = path.suffix in (".safetensors", ".sft", ".gguf", *_PICKLES) or path.parent.is_dir()
    return not looks_local and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model))


def _file(path: Path) -> Checkpoint:
    pickled = path.suffix.lower() in _PICKLES
    readable = _converted(path) if pickled else path
    weights = list_weights(readable)
    check_readable(weight for key, weight in weights.items() if not key.startswith(_REPLACEABLE))
    shapes = shapes_of(weights)
    metadata = read_header(readable).metadata
    for family in FAMILIES.values():
        if checkpoint := family.describe_file(path, shapes, metadata):
            if pickled and not family.is_whole:
                raise TagloomError(f"{family.title} in a pickle", "Use its .safetensors version.", path)
            scaled = family.is_whole and has_scales(weights)
            return replace(checkpoint, path=str(readable), pickle=str(path) if pickled else None, scaled=scaled)
    raise _other_file(path, shapes)


def _other_file(path: Path, shapes: Shapes) -> TagloomError:
    if any(re.search(r"lora_(up|down)\b", key) for key in shapes):
        return TagloomError(f"{path}: a LoRA, not a checkpoint. Give the base model that it is used with.")
    for telltale, kind in _OTHER_MODELS.items():
        if any(telltale in key for key in shapes):
            return untrainable(kind, path)
    return TagloomError(f"{path}: not a checkpoint of a model that Tagloom trains. {_wanted()}")


def _converted(path: Path) -> Path:
    """A .safetensors copy in the cache, named by the content. A damaged one is made again."""
    copy = cache_folder() / "checkpoints" / _sha256(path)[:32] / "model.safetensors"
    mark = copy.with_name(COPY_MARK)
    is_whole = copy.exists() and mark.exists() and mark.read_text("latin-1") == _sha256(copy)
    if not is_whole:
        run_job(_CONVERTING, str(path), str(copy))
        mark.write_bytes(_sha256(copy).encode())
    return copy


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()


def _folder_family(path: Path) -> FamilySpec | None:
    return next((family for family in FAMILIES.values() if family.owns_folder(path)), None)


def _folder(path: Path, name: str) -> Checkpoint:
    family = _folder_family(path)
    if not family:
        raise TagloomError(f"{path}: not a diffusers folder of a model that Tagloom trains. {_wanted()}")
    checkpoint = family.describe_folder(path, name)
    replaceable = {name for name, part in family.parts(checkpoint).items() if part.setting}
    for part in checkpoint.configs.keys() - replaceable:
        check_readable(checkpoint.weights(part).values())
    return checkpoint


def _wanted() -> str:
    *others, last = (family.title for family in FAMILIES.values())
    return f"Give a checkpoint of {', '.join(others)} or {last}, a diffusers folder, or a Hugging Face name."
