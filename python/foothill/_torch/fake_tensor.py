"""Makes fake tensors on an npu predict the strides and dtypes that real ones get.

A trace keeps what it concluded from them: that a reshape is a view, or that a cast is idle. PyTorch
has no hook for a device's own rules, so two of its dispatch modes are wrapped.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._pytree import tree_any, tree_map, tree_map_only

from foothill import _C

_Tensor = torch.Tensor
# Takes the operator, as a function, and its arguments.
_Rule = Callable[..., Any]
_NARROW = (torch.float16, torch.bfloat16)
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_RULES: dict[str, _Rule] = {}


class _ThreadState(threading.local):
    # PyTorch predicts some operators from their parts, which the device would never see.
    is_in_operator = False


_thread = _ThreadState()


def install() -> None:
    _wrap_fake_mode()
    _wrap_functional_mode()
    _wrap_traced_matmul()


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _like(tensor: _Tensor | None, dtype: torch.dtype) -> _Tensor | None:
    if tensor is None or tensor.dtype == dtype:
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _are_mixed(*operands: _Tensor) -> bool:
    dtypes = {operand.dtype for operand in operands}
    return len(dtypes) > 1 and dtypes <= {*_NARROW, torch.float32}


@_rule("_to_copy")
def _cast(call: _Rule, x: _Tensor, **options: Any) -> Any:
    is_plain = options.get("layout") is None and options.get("device") is None
    if is_plain and options.get("dtype") == torch.float64 != x.dtype:
        options["dtype"] = torch.float32
    return call(x, **options)


@_rule("clone", "empty_like", "full_like", "ones_like", "zeros_like")
@_rule("rand_like", "randint_like", "randn_like")
def _copy(call: _Rule, x: _Tensor, *args: Any, **options: Any) -> Any:
    stays = (options.get("device") or x.device).type == "npu"
    if stays and options.get("memory_format") in _CHANNELS_LAST:
        options["memory_format"] = torch.contiguous_format
    return call(x, *args, **options)


@_rule("addbmm", "addmm", "addmv", "baddbmm", "matmul", "mm", "mv")
def _product(call: _Rule, *operands: Any, **options: Any) -> Any:
    if not all(isinstance(each, _Tensor) for each in operands) or not _are_mixed(*operands):
        return call(*operands, **options)
    dtypes = {"addmv": torch.float32, "mv": operands[1].dtype}
    dtype = dtypes.get(call.__name__, operands[0].dtype)
    return call(*(_like(operand, dtype) for operand in operands), **options)


@_rule("bmm")
def _batched_product(call: _Rule, left: _Tensor, right: _Tensor, *rest: Any) -> Any:
    if left.dim() == right.dim() == 3 and _is_known(left.size(0) != right.size(0)):
        if _is_known(left.size(0) == 1):
            left = left.new_empty(right.size(0), *left.shape[1:])
        elif _is_known(right.size(0) == 1):
            right = right.new_empty(left.size(0), *right.shape[1:])
    return _product(call, left, right, *rest)


@_rule("binary_cross_entropy_with_logits")
def _logits_loss(call: _Rule, logits: _Tensor, target: _Tensor, *rest: Any) -> Any:
    return _like(call(logits, target, *rest), target.dtype)


@_rule("native_layer_norm", "native_layer_norm_backward", "native_batch_norm_backward")
def _norm(call: _Rule, first: _Tensor, *rest: Any) -> Any:
    results = call(first, *rest)
    if first.dtype not in _NARROW:
        return results
    return results[0], *(_like(result, torch.float32) for result in results[1:])


@_rule("native_batch_norm", "_native_batch_norm_legit")
@_rule("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training")
def _batch_norm(call: _Rule, x: _Tensor, *rest: Any) -> Any:
    out, mean, rstd, *running = call(x, *rest)
    dtype = torch.float32 if rest[-3] is True and x.dtype in _NARROW else x.dtype
    return out, _like(mean, dtype), _like(rstd, dtype), *running


@_rule("max_pool3d_with_indices", "adaptive_max_pool3d")
def _max_pool3d(call: _Rule, x: _Tensor, *rest: Any) -> Any:
    out, indices = call(x, *rest)
    is_950 = _C.current_chip().name.startswith("Ascend950")
    keeps_int64 = call.__name__ == "adaptive_max_pool3d" and (is_950 or x.dtype == torch.float64)
    return out, indices if keeps_int64 else _like(indices, torch.int32)


@_rule("max_pool2d_with_indices")
def _max_pool2d(call: _Rule, x: _Tensor, kernel: list[int], *rest: Any) -> Any:
    out, indices = call(x, kernel, *rest)
    if _C.follows_pytorch():
        return out, _like(indices, torch.int32)
    *planes, height, width = out.shape
    shape = (*planes, kernel[0] * kernel[-1], ((height * width + 15) // 16 + 1) * 32)
    return out, out.new_empty(shape, dtype=torch.int8)


@_rule("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@_rule("adaptive_max_pool3d_backward")
def _max_pool_backward(call: _Rule, gradient: _Tensor, *rest: Any) -> Any:
    return call(gradient, *rest[:-1], gradient.new_empty(gradient.shape, dtype=torch.int64))


@_rule("argmax", "argmin")
def _extreme(call: _Rule, x: _Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    out = call(x, dim, keepdim)
    return out.new_empty([1] * (call.__name__ == "argmax")) if keepdim and dim is None else out


def _of_integers(call: _Rule, *args: Any, **options: Any) -> Any:
    def settles_dtype(value: object) -> bool:
        if isinstance(value, _Tensor):
            return value.is_floating_point() or value.is_complex()
        return isinstance(value, float | complex | str | torch.SymFloat)

    out = call(*args, **options)
    return out if tree_any(settles_dtype, (args, options)) else _like(out, torch.float32)


def _is_known(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def _row_major(tensor: _Tensor) -> _Tensor:
    if tensor.layout != torch.strided or is_contiguous_or_false(tensor):
        return tensor
    return tensor.new_empty(tensor.shape)


def _name_of(func: OpOverload) -> str:
    return func.overloadpacket.__name__


def _has_row_major_results(name: str) -> bool:
    plain = name.removeprefix("_foreach_").removesuffix("_functional").removesuffix("_no_training")
    return _C.has_row_major_results(plain)


@functools.cache
def _is_one_kernel(func: object) -> bool:
    """Whether the device gets the operator whole."""
    if not isinstance(func, OpOverload) or func.namespace not in ("aten", "prims"):
        return False
    if not torch._C._dispatch_has_kernel(func.name()):
        return False
    key = DispatchKey.CompositeImplicitAutograd
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
    return not is_composite or _name_of(func) in _RULES


def _is_on_npu(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_on_npu, value))
    return isinstance(value, _Tensor) and value.device.type == "npu"


def _predict(func: OpOverload, call: _Rule, args: Any, kwargs: Any) -> Any:
    name = call.__name__ = _name_of(func)
    if func.namespace != "aten" or any(each.alias_info for each in func._schema.returns):
        return call(*args, **kwargs)
    rule = _of_integers if _C.gives_float32_for_integers(name) else _RULES.get(name)
    results = rule(call, *args, **kwargs) if rule else call(*args, **kwargs)
    return tree_map_only(_Tensor, _row_major, results) if _has_row_major_results(name) else results


def _wrap_fake_mode() -> None:
    original = FakeTensorMode.dispatch

    @functools.wraps(original)
    def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _thread.is_in_operator or not _is_one_kernel(func):
            return original(mode, func, types, args, kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return original(mode, func, types, args, kwargs)

        _thread.is_in_operator = True
        try:
            # A subclass, such as DTensor, has its turn first and comes back with its parts.
            if all(issubclass(kind, FakeTensor) for kind in types) and _is_on_npu(args):
                return _predict(func, call, args, kwargs or {})
            return original(mode, func, types, args, kwargs)
        finally:
            _thread.is_in_operator = False

    FakeTensorMode.dispatch = dispatch  # type: ignore[assignment]


@functools.cache
def _loses_strides(func: object) -> bool:
    """Whether it works in place, and functionalisation replaces it by a row-major operator."""
    if not isinstance(func, OpOverload) or func.namespace != "aten":
        return False
    name = _name_of(func)
    if name.startswith("__i"):  # Such as __ilshift__.
        return _has_row_major_results("__" + name.removeprefix("__i"))
    return name.endswith("_") and _has_row_major_results(name[:-1])


def _is_permuted(tensor: _Tensor) -> bool:
    if not _is_on_npu(tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [stride for size, stride in steps if not _is_known(size == 1)]
    return any(_is_known(outer < inner) for outer, inner in itertools.pairwise(strides))


def _wrap_functional_mode() -> None:
    """A permuted tensor that is updated in place must keep its strides, for its later views."""
    original = FunctionalTensorMode.__torch_dispatch__

    @functools.wraps(original)
    def dispatch(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = _loses_strides(func) and all(kind is FunctionalTensor for kind in types)
        if not is_ours or not tree_any(_is_permuted, args[0]):
            return original(mode, func, types, args, kwargs)
        with mode:
            copies = tree_map_only(_Tensor, _Tensor.contiguous, args[0])
            func(copies, *args[1:], **(kwargs or {}))
            tree_map(_Tensor.copy_, args[0], copies)
        return args[0] if func._schema.returns else None

    FunctionalTensorMode.__torch_dispatch__ = dispatch  # type: ignore[assignment]


def _wrap_traced_matmul() -> None:
    """Tracers take matmul apart in Python, and so would pass over the device's kernel."""
    operator = torch.ops.aten.matmul.default
    original = operator.py_kernels[DispatchKey.CompositeImplicitAutograd]

    @functools.wraps(original)
    def matmul(left: _Tensor, right: _Tensor, **options: Any) -> Any:
        if _are_mixed(left, right) and _is_on_npu(left):
            return original(left.float(), right.float(), **options).to(left.dtype)
        return original(left, right, **options)

    for key in (DispatchKey.CompositeImplicitAutograd, DispatchKey.AutogradPrivateUse1):
        operator.py_kernels[key] = matmul
    operator._dispatch_cache.clear()
