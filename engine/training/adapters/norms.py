"""A normalisation layer whose weight and bias learn by an offset, as LyCORIS stores it."""

from torch import Tensor, nn
from torch.nn import functional

from .flat import AdaptedLayer, TensorKind

NORM_KINDS = [TensorKind("weight_offset", "w_norm", neutral=0), TensorKind("bias_offset", "b_norm", neutral=0)]


class NormLayer(AdaptedLayer):
    learns = True  # so no other layer may compute it again without its gradient
    weight_offset: Tensor
    bias_offset: Tensor

    def __init__(self, base: nn.LayerNorm | nn.GroupNorm) -> None:
        super().__init__(base, 1)
        self.eps = base.eps
        self.num_groups = getattr(base, "num_groups", 0)

    @property
    def weight(self) -> Tensor:
        return self.base.weight + self.weight_offset

    @property
    def bias(self) -> Tensor:
        return self.base.bias + self.bias_offset

    def forward(self, x: Tensor) -> Tensor:
        if self.num_groups:
            return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
        return functional.layer_norm(x, self.base.normalized_shape, self.weight, self.bias, self.eps)
