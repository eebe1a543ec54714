"""Makes fake tensors on an npu predict the strides and dtypes that real ones get.

A trace keeps what it concluded from them: that a reshape is a view, or that a cast is idle. PyTorch
has no hook for a device's own rules, so two of its dispatch modes are wrapped.
"""

import functools
import itertools
import threading
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from foothill._torch import dispatcher, fake_results
from foothill._torch.dispatcher import DispatchKey, OpOverload
from foothill._torch.fake_results import has_row_major_results
from foothill._torch.patching import Function, patch
from foothill._torch.pytree import tree_any, tree_map, tree_map_only
from foothill._torch.release import guard_or_false


class _ThreadState(threading.local):
    # PyTorch predicts some operators from their parts, which the device would never see.
    is_in_operator = False


_thread = _ThreadState()


def install() -> None:
    patch(FakeTensorMode, "dispatch", _predict_for_npu)
    patch(FunctionalTensorMode, "__torch_dispatch__", _keep_strides_in_place)
    keys = DispatchKey.CompositeImplicitAutograd, DispatchKey.AutogradPrivateUse1
    dispatcher.patch_kernels(torch.ops.aten.matmul.default, keys, _matmul_of_mixed_floats)


def _predict_for_npu(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """An operator that the device gets whole follows the chip's rules."""
    if _thread.is_in_operator or not _is_one_kernel(func):
        return original(self, func, types, args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return original(self, func, types, args, kwargs)

    _thread.is_in_operator = True
    try:
        # A subclass, such as DTensor, has its turn first and comes back with its parts.
        if all(issubclass(kind, FakeTensor) for kind in types) and _is_on_npu(args):
            return fake_results.predict(func, call, args, kwargs or {})
        return original(self, func, types, args, kwargs)
    finally:
        _thread.is_in_operator = False


def _keep_strides_in_place(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """A permuted tensor that is updated in place must keep its strides, for its later views."""
    is_ours = _loses_strides(func) and all(kind is FunctionalTensor for kind in types)
    if not is_ours or not tree_any(_is_permuted, args[0]):
        return original(self, func, types, args, kwargs)
    with self:
        copies = tree_map_only(Tensor, Tensor.contiguous, args[0])
        func(copies, *args[1:], **(kwargs or {}))
        tree_map(Tensor.copy_, args[0], copies)
    return args[0] if dispatcher.schema_of(func).returns else None


def _matmul_of_mixed_floats(
    original: Function, tensor1: Tensor, tensor2: Tensor, **options: Any
) -> Any:
    """Tracers take matmul apart in Python, and so would pass over the device's kernel."""
    if fake_results.are_mixed_floats(tensor1, tensor2) and _is_on_npu(tensor1):
        return original(tensor1.float(), tensor2.float(), **options).to(tensor1.dtype)
    return original(tensor1, tensor2, **options)


@functools.cache
def _is_one_kernel(func: object) -> bool:
    """Whether the device gets the operator whole."""
    if not isinstance(func, OpOverload) or func.namespace not in ("aten", "prims"):
        return False
    if not dispatcher.is_dispatched(func):
        return False
    return not dispatcher.is_decomposed(func) or fake_results.has_rule(func)


def _is_on_npu(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_on_npu, value))
    return isinstance(value, Tensor) and value.device.type == "npu"


@functools.cache
def _loses_strides(func: object) -> bool:
    """Whether it works in place, and functionalisation replaces it by a row-major operator."""
    if not isinstance(func, OpOverload) or func.namespace != "aten":
        return False
    name = fake_results.name_of(func)
    if name.startswith("__i"):  # Such as __ilshift__.
        return has_row_major_results("__" + name.removeprefix("__i"))
    return name.endswith("_") and has_row_major_results(name[:-1])


def _is_permuted(tensor: Tensor) -> bool:
    if not _is_on_npu(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [stride for size, stride in steps if not guard_or_false(size == 1)]
    return any(guard_or_false(outer < inner) for outer, inner in itertools.pairwise(strides))
