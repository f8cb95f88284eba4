"""Opening a .ckpt without running it. Only the conversion, a job, imports torch."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from ..errors import TagloomError
from ..files import publishing
from ..jobs.serving import JobContext

# What the original Stable Diffusion files hold beside their weights. None of it is needed, so none of it is built.
_IGNORED = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
)


class _Ignored:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def convert(_: JobContext, source: str, target: str) -> None:
    if torch.__version__ < "2.6":  # before it, weights_only could be escaped (CVE-2025-32434)
        cause = "this kind of checkpoint can run code when opened, and only torch 2.6 and later prevent that"
        raise TagloomError(cause, "Use its .safetensors version.", source)
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _IGNORED]):
            stored = torch.load(source, "cpu", weights_only=True)
        named = stored.get("state_dict", stored).items()
    except Exception:  # unpickling raises anything
        raise TagloomError("not a checkpoint of weights alone", "Use its .safetensors version.", source) from None
    tensors = {name: tensor.contiguous().clone() for name, tensor in named if isinstance(tensor, torch.Tensor)}
    with publishing(Path(target)) as scratch:
        save_file(tensors, scratch)
