"""Upstream's two notions of equality. Each function returns what differs, or None."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch

from foothill._torch_npu.testing.common_utils import is_iterable

_RTOL_DTYPES = [
    np.dtype(name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 float16 float32 float64".split()  # noqa: SIM905
]


def _first(differences: Iterable[str | None]) -> str | None:
    return next(filter(None, differences), None)


@dataclass
class Relative:
    """The rule of `assertRtolEqual`: a tolerance p, which a share p of the elements may miss."""

    tolerance: float
    half_tolerance: float
    convert_dtype: bool

    def difference(self, x: Any, y: Any) -> str | None:
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            # Upstream's tests rely on the longer one's surplus being ignored.
            return _first(self.difference(*pair) for pair in zip(x, y, strict=False))
        if isinstance(x, torch.Tensor) and isinstance(y, Sequence):
            y = torch.as_tensor(y, dtype=x.dtype)
        elif isinstance(x, Sequence) and isinstance(y, torch.Tensor):
            x = torch.as_tensor(x, dtype=y.dtype)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            return self._of_tensors(x.detach().cpu(), y.detach().cpu())
        return self._of_arrays(np.asarray(x), np.asarray(y))

    def _of_tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        if self.convert_dtype:
            x = x.to(y.dtype)
        if torch.bfloat16 not in (x.dtype, y.dtype):
            return self._of_arrays(x.numpy(force=True), y.numpy(force=True))
        if mismatch := _kind_mismatch(x, y):
            return mismatch
        close = torch.isclose(x, y, rtol=self.half_tolerance, atol=self.half_tolerance)
        return _result_error(int((~close).sum()), x.numel(), self.half_tolerance, allowed=0)

    def _of_arrays(self, x: np.ndarray, y: np.ndarray) -> str | None:
        if mismatch := _kind_mismatch(x, y):
            return mismatch
        if x.dtype not in _RTOL_DTYPES:
            return f"required dtype in {[str(dtype) for dtype in _RTOL_DTYPES]}, but got {x.dtype}"
        if x.dtype == np.bool_:
            return _result_error(int((x != y).sum()), x.size, 0, allowed=0)
        # NumPy's float16 arithmetic is slow, and finite elements with the same bits need none.
        size, bits = x.size, f"u{x.itemsize}"
        suspects = (x.view(bits) != y.view(bits)) | ~np.isfinite(x)
        x, y = x[suspects], y[suspects]
        if (np.isnan(x) != np.isnan(y)).any():
            return "result error: the NaNs are in different places"
        half = x.dtype == np.float16
        tolerance, floor = (self.half_tolerance, 6e-8) if half else (self.tolerance, 1e-9)
        # In the operands' own dtype, as upstream computes it. NaN compares as a miss.
        with np.errstate(all="ignore"):
            gap = np.abs(np.where(np.isnan(x), np.zeros_like(x), y - x))
            relative_gap = gap / (np.maximum(np.abs(x), np.abs(y)) + floor)
        misses = min(int((~(each <= tolerance)).sum()) for each in (gap, relative_gap))
        return _result_error(misses, size, tolerance, allowed=tolerance * size)


def _kind_mismatch(x: Any, y: Any) -> str | None:
    if x.shape != y.shape:
        return f"shape error: {list(x.shape)} and {list(y.shape)}"
    return f"dtype error: {x.dtype} and {y.dtype}" if x.dtype != y.dtype else None


def _result_error(misses: int, size: int, tolerance: float, allowed: float) -> str | None:
    if misses <= allowed:
        return None
    return f"result error: {misses} of {size} elements differ by more than {tolerance}"


@dataclass
class Absolute:
    """The rule of `assertEqual`: an absolute tolerance on every number, at any depth."""

    tolerance: float
    allow_inf: bool
    exact_dtype: bool

    def difference(self, x: Any, y: Any) -> str | None:
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            return self._of_tensors(x.detach().cpu(), y.detach().cpu())
        if _are_equal_arrays(x, y):  # Millions of elements would take minutes one by one.
            return None
        if isinstance(x, Number | np.bool_) or isinstance(y, Number | np.bool_):
            return self._of_numbers(_unwrap(x), _unwrap(y))
        if isinstance(x, OrderedDict) and isinstance(y, OrderedDict):
            return self.difference(x.items(), y.items())
        if isinstance(x, dict) and isinstance(y, dict):
            return self.difference(set(x), set(y)) or _first(self.difference(x[k], y[k]) for k in x)
        if all(is_iterable(v) and not isinstance(v, str | bytes | set) for v in (x, y)):
            if len(x) != len(y):
                return f"the lengths are {len(x)} and {len(y)}"
            return _first(self.difference(*pair) for pair in zip(x, y, strict=True))
        return None if x == y else f"{x!r} != {y!r}"

    def _of_numbers(self, x: Any, y: Any) -> str | None:
        if not (isinstance(x, Number) and isinstance(y, Number)):
            return f"{x!r} != {y!r}"
        pair = np.array([x, y], dtype=np.complex128)
        if np.isinf(pair).any():
            if not self.allow_inf:
                return f"expected finite numbers, but got {x} and {y}"
            return None if x == y else f"{x} != {y}"
        gap = abs(x - y)  # type: ignore[operator]
        return None if gap <= self.tolerance else f"{x} != {y} within {self.tolerance}"

    def _of_tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        if (x.layout, x.is_quantized) != (y.layout, y.is_quantized):
            return "one tensor is sparse or quantised and the other is not"
        if x.shape != y.shape or ((self.exact_dtype or x.is_quantized) and x.dtype != y.dtype):
            return _kind_mismatch(x, y)
        if x.is_quantized:
            return self.difference([x.int_repr(), x.dequantize()], [y.int_repr(), y.dequantize()])
        x, y = x.to_dense().cpu(), y.to_dense().cpu().to(x.dtype)
        wide = torch.complex128 if x.is_complex() else torch.float64
        gap = (x.to(wide) - y.to(wide)).abs()
        if x.is_floating_point() or x.is_complex():
            x, y = x.to(wide), y.to(wide)
            gap = gap.masked_fill((x.isnan() & y.isnan()) | ((x == y) & self.allow_inf), 0)
        else:
            gap = gap.maximum(x != y)  # float64 cannot tell large int64 neighbours apart.
        misses = int((~(gap <= self.tolerance)).sum())
        if misses == 0:
            return None
        return f"{misses} of {x.numel()} elements differ, by up to {gap.max()} > {self.tolerance}"


def _are_equal_arrays(x: Any, y: Any) -> bool:
    are_numeric = all(isinstance(v, np.ndarray) and v.dtype.kind in "biuf" for v in (x, y))
    return are_numeric and np.array_equal(x, y) and bool(np.isfinite(x).all())


def _unwrap(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
