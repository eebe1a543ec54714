"""The operators of `torch_npu`, which are those of `torch.ops.npu` under the same names."""

from collections.abc import Callable
from typing import Any

import torch

from foothill._npu import Format


def get_npu_format(tensor: torch.Tensor) -> Format:
    """The format of a tensor's storage."""
    return Format(torch.ops.npu.get_npu_format(tensor))


def operators() -> dict[str, Callable[..., Any]]:
    """Every operator that has a schema, by name."""
    qualified = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("npu::"))
    names = {name.removeprefix("npu::").partition(".")[0] for name in qualified}
    return {name: find_operator(name) for name in sorted(names)} | {
        "get_npu_format": get_npu_format
    }


def find_operator(name: str) -> Callable[..., Any]:
    """Also serves as torch_npu's `__getattr__`, for operators that are defined later, or never."""
    operator = None if name.startswith("__") else getattr(torch.ops.npu, name, None)
    if not isinstance(operator, torch._ops.OpOverloadPacket):
        raise AttributeError(
            f"module 'torch_npu' has no attribute {name!r} (Foothill does not implement it)"
        )
    return operator
