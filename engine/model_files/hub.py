"""Fetching a diffusers folder from Hugging Face."""

import errno
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import TagloomError

_WEIGHTS = ["*/diffusion_pytorch_model.safetensors", "*/model.safetensors", "*/*model-0*.safetensors"]


def download_configs(name: str) -> Path:
    return snapshot(name, allow_patterns=["model_index.json", "*/config.json", "*/scheduler_config.json"])


def download_model(name: str) -> Path:
    """Repositories hold the same weights in several forms. This fetches one: the plain one, else fp16."""
    folder = snapshot(name, allow_patterns=["*.json", *_WEIGHTS], ignore_patterns=["safety_checker/*"])
    parts = [config.parent for config in folder.glob("*/config.json") if config.parent.name != "safety_checker"]
    lacking = [f"{part.name}/*.fp16*.safetensors" for part in parts if not any(part.glob("*.safetensors"))]
    if lacking:
        snapshot(name, revision=folder.name, allow_patterns=lacking)
    return folder


def snapshot(name: str, **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, **options))
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library it uses
        raise _explained(name, error) from None


def _explained(name: str, error: Exception) -> TagloomError:
    from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError

    log_in = "set the environment variable HF_TOKEN to a token of your account"
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, GatedRepoError) or (status == 403 and "gated" in str(cause)):
            remedy = f"Accept its licence at https://huggingface.co/{name}, and {log_in} that may read gated models."
            return TagloomError(f"'{name}' is a gated model on Hugging Face", remedy)
        if isinstance(cause, RepositoryNotFoundError):
            remedy = f"Check the name. If the model is private, {log_in}."
            return TagloomError(f"'{name}' is no file or folder here, and no public model on Hugging Face", remedy)
        if getattr(cause, "errno", None) == errno.ENOSPC:
            remedy = "Make room, or set the environment variable HF_HOME to a folder on another disk."
            return TagloomError(f"The disk filled up while '{name}' was downloaded", remedy)
    return TagloomError(
        f"'{name}' is no file or folder here, and could not be fetched from Hugging Face ({type(error).__name__})",
        "Check the name and your connection.",
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The client reports some refusals as a file that is missing from its cache."""
    while error:
        yield error
        error = error.__cause__
