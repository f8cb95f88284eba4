"""Meta tensors have shapes and no data. Within these modes they meet the operators that a GPU's tensors would."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...families.parts.layers import is_compiling

META = torch.device("meta")


class MetaAutocast(TorchFunctionMode):
    """CUDA's rules for the functions that the models call. torch's own autocast ignores meta tensors."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        narrow = (functional.linear, torch.conv2d, functional.scaled_dot_product_attention)
        wide = (functional.group_norm, functional.layer_norm)
        self._types: dict[Any, torch.dtype] = dict.fromkeys(narrow, dtype)
        self._types |= dict.fromkeys(wide, torch.float32)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cast(value: Any) -> Any:
            if function in self._types and torch.is_tensor(value) and value.is_floating_point():
                return value.to(self._types[function])
            return value

        return function(*map(cast, args), **{name: cast(value) for name, value in (kwargs or {}).items()})


@contextmanager
def fused_kernels() -> Iterator[None]:
    """On meta tensors torch would spell attention and RMS norms out, and keep all their parts."""
    stand_ins: dict[str, Any] = {"scaled_dot_product_attention": _attend}
    if torch.__version__ >= "2.9":  # before it, a GPU spells this out too
        stand_ins["rms_norm"] = _rms_norm
    originals = {name: getattr(functional, name) for name in stand_ins}
    vars(functional).update(stand_ins)
    try:
        yield
    finally:
        vars(functional).update(originals)


def _attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if is_compiling():
        return torch.rms_norm(x, shape, weight, eps)
    return functional.layer_norm(x, shape, weight)  # one kernel each way, with the same tensors read, written and kept
