"""foothill.quantize: what a low-precision recipe does to a tensor, on any chip."""

import dataclasses

import torch

from foothill import _startup
from foothill._api.recipes import canonical_recipe

_startup.require("foothill.quantize")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """What `quantize` returns. It stands for `codes * (block_scales * scale)`.

    Attributes:
        recipe: The recipe's first name.
        shape: The shape of the tensor that it stands for.
        dtype: The dtype of the tensor that was quantised.
        codes: float8_e4m3fn, or uint8 with two E2M1 codes in each byte, the first in the low half.
        block_scales: One for each block along the last dimension, or None.
        scale: The scale of the whole tensor.
    """

    __module__ = "foothill"

    recipe: str
    shape: torch.Size
    dtype: torch.dtype
    codes: torch.Tensor
    block_scales: torch.Tensor | None
    scale: float
    _transposed: bool = False

    @property
    def T(self) -> "QuantizedTensor":
        """The transpose of a matrix. It shares the codes and scales, which are not transposed."""
        if len(self.shape) != 2:
            raise ValueError(
                f"foothill.quantize: T needs a matrix, but got shape {list(self.shape)}"
            )
        shape = torch.Size(reversed(self.shape))
        return dataclasses.replace(self, shape=shape, _transposed=not self._transposed)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values that it stands for, by default in the dtype that was quantised."""
        values = torch.ops.foothill._dequantize(*self._parts(), dtype or self.dtype)
        return values.T if self._transposed else values

    def __matmul__(self, other: "QuantizedTensor") -> torch.Tensor:
        """`(..., k) @ (k, n)`, summed in float32. The two recipes may differ."""
        if not isinstance(other, QuantizedTensor):
            return NotImplemented
        if len(other.shape) != 2 or self.shape[-1] != other.shape[0]:
            raise ValueError(
                "foothill.quantize: a product needs shapes (..., k) and (k, n), but got "
                f"{list(self.shape)} and {list(other.shape)}"
            )
        dtype = torch.promote_types(self.dtype, other.dtype)
        product = torch.ops.foothill._quantized_matmul(
            *self._parts(), self._transposed, *other._parts(), other._transposed, dtype
        )
        return product.view(*self.shape[:-1], other.shape[1])

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(recipe={self.recipe!r}, shape={list(self.shape)}, "
            f"dtype={self.dtype}, device='{self.codes.device}')"
        )

    def _parts(self) -> tuple[torch.Tensor, torch.Tensor | None, int, float]:
        return self.codes, self.block_scales, self.shape[0 if self._transposed else -1], self.scale


def quantize(
    x: torch.Tensor, recipe: str, *, amax_history: torch.Tensor | None = None, margin: int = 0
) -> QuantizedTensor:
    """Quantises a tensor on the CPU or an npu, in blocks along its last dimension.

    No gradient flows through the result.

    Args:
        x: float32, float16 or bfloat16.
        recipe: "fp8_current_scaling", "fp8_delayed_scaling" (or "fp8"), "mxfp8" (or
            "mxfp8_block_scaling"), "mxfp4" (or "mxfp4_block_scaling") or "nvfp4".
        amax_history: For delayed scaling, a float32 vector of the largest magnitudes of earlier
            steps, the newest first. Start it as zeros; each call shifts that of `x` into it.
        margin: For delayed scaling, the powers of two of headroom to leave.
    """
    recipe = canonical_recipe("foothill.quantize", recipe)
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"foothill.quantize: x must be a tensor, but got {type(x).__name__}")
    codes, blocks, scale = torch.ops.foothill._quantize(x.detach(), recipe, amax_history, margin)
    block_scales = None if recipe.startswith("fp8") else blocks
    return QuantizedTensor(recipe, x.shape, x.dtype, codes, block_scales, scale)
