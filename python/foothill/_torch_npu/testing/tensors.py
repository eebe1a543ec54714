"""Random test inputs, each as a pair of equal tensors on the CPU and on an npu.

They draw from NumPy's global generator, because upstream's tests seed that one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from foothill._torch_npu.testing.common_utils import get_npu_device

Pair = tuple[torch.Tensor, torch.Tensor]
Device = torch.device | str | None

_KEEP_FORMAT = -1


def _pair(values: np.ndarray, npu_format: int = _KEEP_FORMAT, device: Device = None) -> Pair:
    host = torch.from_numpy(values)
    copy = host.to(device or get_npu_device())
    if npu_format != _KEEP_FORMAT:
        copy = torch.ops.npu.npu_format_cast(copy, npu_format)
    return host, copy


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Device = None
) -> Pair:
    """Uniform values for `item`, which is `[NumPy dtype, format or -1, shape]`."""
    dtype, npu_format, shape = item[:3]
    values = np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype)
    return _pair(values, npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = _KEEP_FORMAT,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Device = None,
) -> Pair:
    """As upstream's does, gives int32 for every dtype but bool, float16 and float32."""
    values: np.ndarray
    if floating := {torch.float16: np.float16, torch.float32: np.float32}.get(dtype):
        values = np.random.uniform(min_value, max_value, shape).astype(floating)
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(np.bool_)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _pair(values, npu_format if floating else _KEEP_FORMAT, device)


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[np.ndarray]]:
    """The CPU's and the npu's results of a binary function, for two ways of broadcasting."""
    results = []
    for shapes in ([(2, 3, 4, 5), (1, 1, 1)], [(2, 3, 4, 5), (4, 5)]):
        left, right = (_pair(np.random.rand(*shape).astype(np.float32)) for shape in shapes)
        results.append([fn(x, y).cpu().numpy() for x, y in zip(left, right, strict=True)])
    return results


# Test files import it, and pytest would take it for a test of theirs.
test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]
