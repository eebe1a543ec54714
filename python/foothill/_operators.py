"""The operators of `torch_npu`, which are those of `torch.ops.npu` under the same names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverloadPacket

from foothill import _C, _missing
from foothill._npu import Format


def get_npu_format(tensor: torch.Tensor) -> Format:
    """The format of a tensor's storage."""
    return Format(torch.ops.npu.get_npu_format(tensor))


@functools.cache
def operators() -> dict[str, Callable[..., Any]]:
    """Every operator that has a schema, by name."""
    qualified = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("npu::"))
    names = {name.removeprefix("npu::").partition(".")[0] for name in qualified}
    found: dict[str, Callable[..., Any]] = {
        name: shorten_calls(find_operator(name)) for name in sorted(names)
    }
    return found | {"get_npu_format": get_npu_format}


def find_operator(name: str) -> OpOverloadPacket:
    """Also serves as torch_npu's `__getattr__`, for operators that are defined later, or never."""
    operator = None if name.startswith("__") else getattr(torch.ops.npu, name, None)
    if not isinstance(operator, OpOverloadPacket):
        raise _missing.no_such_name("torch_npu", name, "npu", "atb")
    return operator


def shorten_calls(operator: OpOverloadPacket) -> OpOverloadPacket:
    """Speeds up the overload that a call tries first.

    The object stays PyTorch's own, so Dynamo, export and pattern matchers know it as before.
    """
    name = operator._qualified_op_name
    operator._op = _C.DirectCall(name, operator._overload_names[0], operator._op)
    torch.jit._builtins._register_builtin(operator._op, name)
    return operator
