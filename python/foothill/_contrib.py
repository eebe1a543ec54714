"""The layers of `torch_npu.contrib`."""

import warnings

import torch
from torch import Tensor, nn


def _check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def dropout_with_byte_mask(
    input1: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    _check_probability(p)
    if inplace:
        raise ValueError("dropout_with_byte_mask: inplace must be False")
    return torch.ops.npu.dropout_with_byte_mask(input1, p, training)


class DropoutWithByteMask(nn.Module):
    """As `torch.nn.Dropout`. Upstream ignores `max_seed` too."""

    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 2**10 - 1) -> None:
        super().__init__()
        _check_probability(p)
        self.p = p
        self.inplace = inplace

    def forward(self, input1: Tensor) -> Tensor:
        return dropout_with_byte_mask(input1, self.p, self.training, self.inplace)


class NpuDropPath(nn.Module):
    """Zeroes whole samples in training, but only after `enable_droppath_ensemble`."""

    _enabled = False

    def __init__(self, drop_prob: float | None = None) -> None:
        super().__init__()
        self.drop_prob = drop_prob or 0.0
        _check_probability(self.drop_prob)
        self.keep_prob = 1 - self.drop_prob

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.drop_prob):
            return x
        if not NpuDropPath._enabled:
            warnings.warn(
                "NpuDropPath drops nothing, here as on the chip, until "
                "NpuDropPath.enable_droppath_ensemble(model) is called",
                stacklevel=1,
            )
            return x
        return x * nn.functional.dropout(x.new_ones(len(x), *[1] * (x.dim() - 1)), self.drop_prob)

    @classmethod
    def enable_droppath_ensemble(cls, model: nn.Module) -> None:
        NpuDropPath._enabled = True
