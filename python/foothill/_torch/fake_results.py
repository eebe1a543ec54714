"""The dtypes, shapes and strides that a chip gives the results of PyTorch's operators.

These rules are for fake tensors. src/chip/operator_results.cpp has those for real ones.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foothill import _C
from foothill._torch.dispatcher import OpOverload, schema_of
from foothill._torch.pytree import tree_any, tree_map_only
from foothill._torch.release import guard_or_false, is_contiguous_or_false

# Takes the operator, as a function, and its arguments.
_Rule = Callable[..., Any]
_HALVES = (torch.float16, torch.bfloat16)
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_RULES: dict[str, _Rule] = {}
# The storages of results that are row-major as on a chip, where the CPU's would be permuted.
_REORDERED: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def has_rule(func: OpOverload) -> bool:
    return name_of(func) in _RULES


def predict(func: OpOverload, call: _Rule, args: Any, kwargs: Any) -> Any:
    """The results on an npu. `call` gives those that PyTorch predicts for any arguments."""
    name = call.__name__ = name_of(func)
    if func is torch.ops.aten.view.default and _is_permuted_result(args[0]):
        return _view_in_restored_order(*args)
    if func.namespace != "aten" or any(each.alias_info for each in schema_of(func).returns):
        return call(*args, **kwargs)
    rule = _of_integers if _C.gives_float32_for_integers(name) else _RULES.get(name)
    results = rule(call, *args, **kwargs) if rule else call(*args, **kwargs)
    return tree_map_only(Tensor, _row_major, results) if has_row_major_results(name) else results


def _is_permuted_result(x: Tensor) -> bool:
    """Whether it permutes the whole of a result to which the CPU would give other strides."""
    if x.layout != torch.strided or x.untyped_storage() not in _REORDERED:
        return False
    is_whole = guard_or_false(x.numel() * x.element_size() == x.untyped_storage().nbytes())
    return is_whole and not is_contiguous_or_false(x)


def _view_in_restored_order(x: Tensor, size: Any) -> Tensor:
    """The device restores the CPU's order for a view that needs it, and reports a hazard."""
    copy = x.reshape(size)
    return x.as_strided(copy.shape, copy.stride())


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _like(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None or tensor.dtype == dtype:
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype)


def are_mixed_floats(*operands: Tensor) -> bool:
    dtypes = {operand.dtype for operand in operands}
    return len(dtypes) > 1 and dtypes <= {*_HALVES, torch.float32}


@_rule("_to_copy")
def _cast(call: _Rule, x: Tensor, **options: Any) -> Any:
    is_plain = options.get("layout") is None and options.get("device") is None
    if is_plain and options.get("dtype") == torch.float64 != x.dtype:
        options["dtype"] = torch.float32
    return call(x, **options)


@_rule("clone", "empty_like", "full_like", "ones_like", "zeros_like")
@_rule("rand_like", "randint_like", "randn_like")
def _copy(call: _Rule, x: Tensor, *args: Any, **options: Any) -> Any:
    stays = (options.get("device") or x.device).type == "npu"
    if stays and options.get("memory_format") in _CHANNELS_LAST:
        options["memory_format"] = torch.contiguous_format
    return call(x, *args, **options)


@_rule("addbmm", "addmm", "addmv", "baddbmm", "matmul", "mm", "mv")
def _product(call: _Rule, *operands: Any, **options: Any) -> Any:
    if not all(isinstance(each, Tensor) for each in operands) or not are_mixed_floats(*operands):
        return call(*operands, **options)
    dtypes = {"addmv": torch.float32, "mv": operands[1].dtype}
    dtype = dtypes.get(call.__name__, operands[0].dtype)
    return call(*(_like(operand, dtype) for operand in operands), **options)


@_rule("bmm")
def _batched_product(call: _Rule, left: Tensor, right: Tensor, *rest: Any) -> Any:
    if left.dim() == right.dim() == 3 and guard_or_false(left.size(0) != right.size(0)):
        if guard_or_false(left.size(0) == 1):
            left = left.new_empty(right.size(0), *left.shape[1:])
        elif guard_or_false(right.size(0) == 1):
            right = right.new_empty(left.size(0), *right.shape[1:])
    return _product(call, left, right, *rest)


@_rule("binary_cross_entropy_with_logits")
def _logits_loss(call: _Rule, logits: Tensor, target: Tensor, *rest: Any) -> Any:
    return _like(call(logits, target, *rest), target.dtype)


@_rule("native_layer_norm", "native_layer_norm_backward", "native_batch_norm_backward")
def _norm(call: _Rule, first: Tensor, *rest: Any) -> Any:
    results = call(first, *rest)
    if first.dtype not in _HALVES:
        return results
    return results[0], *(_like(result, torch.float32) for result in results[1:])


@_rule("native_batch_norm", "_native_batch_norm_legit")
@_rule("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training")
def _batch_norm(call: _Rule, x: Tensor, *rest: Any) -> Any:
    out, mean, rstd, *running = call(x, *rest)
    dtype = torch.float32 if rest[-3] is True and x.dtype in _HALVES else x.dtype
    return out, _like(mean, dtype), _like(rstd, dtype), *running


@_rule("max_pool3d_with_indices", "adaptive_max_pool3d")
def _max_pool3d(call: _Rule, x: Tensor, *rest: Any) -> Any:
    out, indices = call(x, *rest)
    is_950 = _C.current_chip().name.startswith("Ascend950")
    keeps_int64 = call.__name__ == "adaptive_max_pool3d" and (is_950 or x.dtype == torch.float64)
    return out, indices if keeps_int64 else _like(indices, torch.int32)


@_rule("max_pool2d_with_indices")
def _max_pool2d(call: _Rule, x: Tensor, kernel: list[int], *rest: Any) -> Any:
    out, indices = call(x, kernel, *rest)
    if _C.follows_pytorch():
        return out, _like(indices, torch.int32)
    *planes, height, width = out.shape
    shape = (*planes, kernel[0] * kernel[-1], ((height * width + 15) // 16 + 1) * 32)
    return out, out.new_empty(shape, dtype=torch.int8)


@_rule("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@_rule("adaptive_max_pool3d_backward")
def _max_pool_backward(call: _Rule, gradient: Tensor, *rest: Any) -> Any:
    return call(gradient, *rest[:-1], gradient.new_empty(gradient.shape, dtype=torch.int64))


@_rule("argmax", "argmin")
def _extreme(call: _Rule, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    out = call(x, dim, keepdim)
    return out.new_empty([1] * (call.__name__ == "argmax")) if keepdim and dim is None else out


def _of_integers(call: _Rule, *args: Any, **options: Any) -> Any:
    def settles_dtype(value: object) -> bool:
        if isinstance(value, Tensor):
            return value.is_floating_point() or value.is_complex()
        return isinstance(value, float | complex | str | torch.SymFloat)

    out = call(*args, **options)
    return out if tree_any(settles_dtype, (args, options)) else _like(out, torch.float32)


def _row_major(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or is_contiguous_or_false(tensor):
        return tensor
    result = tensor.new_empty(tensor.shape)
    _REORDERED.add(result.untyped_storage())
    return result


def name_of(func: OpOverload) -> str:
    return func.overloadpacket.__name__


def has_row_major_results(name: str) -> bool:
    plain = name.removeprefix("_foreach_").removesuffix("_functional").removesuffix("_no_training")
    return _C.has_row_major_results(plain)
