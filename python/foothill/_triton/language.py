"""Ascend's versions of functions of `triton.language`.

`triton.language` stays as it is. The code generator calls these in their place, for an npu alone.
"""

import math
import warnings
from typing import Any

import triton
import triton.language as tl
from triton.language.core import builtin

from foothill._triton.building import Semantic, axis_of, external, plain


def _is_narrow_float(dtype: Any) -> bool:
    return bool(dtype.is_floating() and dtype.primitive_bitwidth < 32)


def _also_of_narrow_floats(function: Any) -> Any:
    """Computes in float32, and rounds once."""

    def call(*args: Any, _semantic: Semantic = None, **kwargs: Any) -> Any:
        given = [_semantic.to_tensor(operand) for operand in (*args, *kwargs.values())]
        dtype = given[0].dtype
        if function is tl.ceil and dtype.is_int() and not dtype.is_bool():
            return given[0]
        wide = [_semantic.cast(x, tl.float32) if _is_narrow_float(x.dtype) else x for x in given]
        named = dict(zip(kwargs, wide[len(args) :], strict=True))
        result = function(*wide[: len(args)], **named, _semantic=_semantic)
        is_narrow = all(x.dtype == dtype for x in given) and _is_narrow_float(dtype)
        return _semantic.cast(result, dtype) if is_narrow else result

    return builtin(call)


@builtin
def cdiv(x: Any, div: Any, _semantic: Semantic = None) -> Any:
    """Takes floats too, and keeps constants constant."""
    x, div = plain(x), plain(div)
    if not isinstance(x, tl.tensor) and not isinstance(div, tl.tensor):
        are_integers = isinstance(x, int) and isinstance(div, int)
        return tl.constexpr(-(-x // div) if are_integers else math.ceil(x / div))
    x, div = _semantic.to_tensor(x), _semantic.to_tensor(div)
    if x.dtype.is_int() and div.dtype.is_int():
        return _semantic.floordiv(_semantic.add(x, _semantic.sub(div, 1, False), False), div)
    return _semantic.cast(tl.ceil(_semantic.truediv(x, div), _semantic=_semantic), x.dtype)


@builtin
def load(*args: Any, care_padding: Any = True, _semantic: Semantic = None, **kwargs: Any) -> Any:
    """Masked lanes hold 0, whatever `care_padding` says."""
    return tl.load(*args, **kwargs, _semantic=_semantic)


@builtin
def make_block_ptr(*args: Any, _semantic: Semantic = None, **kwargs: Any) -> Any:
    """On Ascend it is not deprecated."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tl.make_block_ptr is deprecated")
        return tl.make_block_ptr(*args, **kwargs, _semantic=_semantic)


@builtin
def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: Any = None,
    bitcast: Any = False,
    overflow_mode: Any = None,
    _semantic: Semantic = None,
) -> Any:
    mode, dtype, value = plain(overflow_mode), plain(dtype), _semantic.to_tensor(input)
    if mode not in (None, "trunc", "saturate"):
        raise ValueError(f"cast: overflow_mode must be 'trunc' or 'saturate', but got {mode!r}")
    if mode == "saturate" and not plain(bitcast) and dtype.is_int() and not dtype.is_bool():
        value = _within_range_of(dtype, value, _semantic)
    return tl.cast(value, dtype, fp_downcast_rounding, bitcast, _semantic=_semantic)


def _within_range_of(dtype: Any, value: Any, semantic: Semantic) -> Any:
    if value.dtype.is_floating():
        if dtype.primitive_bitwidth >= 32:
            return value  # The conversion saturates.
        value = semantic.cast(value, tl.int32)
    least = max(dtype.get_int_min_value(), value.dtype.get_int_min_value())
    greatest = min(dtype.get_int_max_value(), value.dtype.get_int_max_value())
    for limit, bound in ((semantic.maximum, least), (semantic.minimum, greatest)):
        value = limit(value, semantic.scalar_constant(bound, value.dtype), tl.PropagateNan.NONE)
    return value


def _keeping_integer_type(function: Any) -> Any:
    """Triton's reduction gives int32 for narrower integers."""

    def call(input: Any, *args: Any, _semantic: Semantic, _generator: Any, **kwargs: Any) -> Any:
        result = _generator.call_JitFunction(function, [input, *args], kwargs)
        is_chosen = plain(kwargs.get("dtype")) is not None or (function is tl.sum and len(args) > 2)
        if is_chosen or isinstance(result, tl.tuple) or not input.dtype.is_int():
            return result
        return result if input.dtype.is_bool() else _semantic.cast(result, input.dtype)

    return builtin(call)


_largest = _keeping_integer_type(tl.max)


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@builtin
def largest(
    input: Any,
    axis: Any = None,
    return_indices: Any = False,
    return_indices_tie_break_left: Any = True,
    keep_dims: Any = False,
    propagate_nan: Any = False,
    _semantic: Semantic = None,
    _generator: Any = None,
) -> Any:
    compiler = {"_semantic": _semantic, "_generator": _generator}
    if not plain(propagate_nan) or plain(return_indices) or not input.dtype.is_floating():
        options = (axis, return_indices, return_indices_tie_break_left, keep_dims)
        return _largest(input, *map(tl.constexpr, options), **compiler)
    if _is_narrow_float(input.dtype):
        input = _semantic.cast(input, tl.float32)
    return tl.reduce(input, axis, _larger_or_nan, keep_dims, **compiler)


# Triton builds the next three from blocks with an axis for each bit of an index, which takes a
# power of two.


def _part_of(block: Any, axis: int, start: int, step: int, size: int, semantic: Semantic) -> Any:
    def on_axis(there: int, elsewhere: list[int]) -> list[int]:
        return [*elsewhere[:axis], there, *elsewhere[axis + 1 :]]

    shape = [plain(each) for each in block.shape]
    operands = [block, *on_axis(start, [0] * len(shape)), *on_axis(step, [1] * len(shape))]
    part_type = tl.block_type(block.dtype, on_axis(size, shape))
    return external(semantic, "extract_slice", operands, part_type)


@builtin
def flip(x: Any, dim: Any = None, _semantic: Semantic = None) -> Any:
    axis = axis_of("flip", x, dim)
    size = plain(x.shape[axis])
    return _part_of(x, axis, size - 1, -1, size, _semantic)


@builtin
def sort(x: Any, dim: Any = None, descending: Any = False, _semantic: Semantic = None) -> Any:
    if axis_of("sort", x, dim) != len(x.shape) - 1:
        raise ValueError(f"sort: dim must be the last, but got {plain(dim)}")
    operands = [x, bool(plain(descending)), x.dtype.is_int_unsigned()]
    return external(_semantic, "sort", operands, x.type)


@builtin
def topk(x: Any, k: Any, dim: Any = None, _semantic: Semantic = None) -> Any:
    ordered = sort(x, dim, True, _semantic=_semantic)
    if not 0 < plain(k) <= plain(x.shape[-1]):
        raise ValueError(f"topk: k must be from 1 to {plain(x.shape[-1])}, but got {plain(k)}")
    return _part_of(ordered, len(x.shape) - 1, 0, 1, plain(k), _semantic)


@triton.jit
def _scaled(values: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """Each exponent serves a run of a row. A signed one has no bias."""
    rows: tl.constexpr = values.shape[0]
    runs: tl.constexpr = exponents.shape[1]
    bias: tl.constexpr = 0 if exponents.dtype.is_int_signed() else 127
    factors = tl.exp2(exponents.to(tl.float32) - bias)[:, :, None]
    grouped = values.reshape(rows, runs, values.shape[1] // runs).to(tl.float32)
    return (grouped * factors).reshape(rows, values.shape[1]).to(values.dtype)


@builtin
def dot_scaled(
    lhs: Any,
    lhs_scale: Any,
    lhs_format: Any,
    rhs: Any,
    rhs_scale: Any,
    rhs_format: Any,
    acc: Any = None,
    fast_math: Any = False,
    lhs_k_pack: Any = True,
    rhs_k_pack: Any = True,
    out_dtype: Any = tl.float32,
    _semantic: Semantic = None,
    _generator: Any = None,
) -> Any:
    def scaled(rows: Any, exponents: Any) -> Any:
        if plain(exponents) is None:
            return rows
        return _generator.call_JitFunction(_scaled, [rows, exponents], {})

    formats = {plain(lhs_format), plain(rhs_format)}
    is_plain = plain(lhs_k_pack) and plain(rhs_k_pack) and len(lhs.shape) == 2
    if not is_plain or formats != {lhs.dtype.name} or not formats <= {"bf16", "fp16"}:
        raise NotImplementedError("dot_scaled is implemented only for matrices of bf16 or fp16")
    right = _semantic.permute(scaled(_semantic.permute(rhs, (1, 0)), rhs_scale), (1, 0))
    return tl.dot(scaled(lhs, lhs_scale), right, acc, out_dtype=out_dtype, _semantic=_semantic)


_MATH = "ceil cos div_rn erf exp exp2 floor log log2 rsqrt sin sqrt sqrt_rn"
REPLACEMENTS = {name: _also_of_narrow_floats(getattr(tl, name)) for name in _MATH.split()} | {
    "bitonic_merge": sort,
    "cast": cast,
    "cdiv": cdiv,
    "dot_scaled": dot_scaled,
    "flip": flip,
    "load": load,
    "make_block_ptr": make_block_ptr,
    "max": largest,
    "min": _keeping_integer_type(tl.min),
    "sort": sort,
    "sum": _keeping_integer_type(tl.sum),
    "to": cast,
    "topk": topk,
}
