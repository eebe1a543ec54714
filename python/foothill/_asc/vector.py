"""The vector unit's instructions, other than reductions.

Each takes `count`, or in its place `mask, repeat_times, repeat_params`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from foothill._asc import arguments
from foothill._asc.arguments import instance, integer
from foothill._asc.blocks import core
from foothill._asc.enums import CMPMODE, SELMODE, RoundMode
from foothill._asc.operands import (
    BinaryRepeatParams,
    BrcbRepeatParams,
    Mask,
    UnaryRepeatParams,
    extent,
    local,
    operands,
    strided,
)
from foothill._asc.tensors import LocalTensor

Function = TypeVar("Function", bound=Callable[..., None])


def _named(function: Function, name: str, formula: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"dst = {formula}"
    return function


def _unary(name: str, formula: str) -> Callable[..., None]:
    def instruction(
        dst: LocalTensor,
        src: LocalTensor,
        count: Mask | None = None,
        repeat_times: int | None = None,
        repeat_params: UnaryRepeatParams | None = None,
        *,
        mask: Mask | None = None,
    ) -> None:
        lanes = extent(name, count, mask, repeat_times)
        tensors = operands(name, lanes, repeat_params, UnaryRepeatParams, dst=dst, src=src)
        core(name).elementwise(name, *tensors, None, lanes)

    return _named(instruction, name, formula)


def _binary(name: str, formula: str) -> Callable[..., None]:
    def instruction(
        dst: LocalTensor,
        src0: LocalTensor,
        src1: LocalTensor,
        count: Mask | None = None,
        repeat_times: int | None = None,
        repeat_params: BinaryRepeatParams | None = None,
        *,
        mask: Mask | None = None,
    ) -> None:
        lanes = extent(name, count, mask, repeat_times)
        tensors = operands(
            name, lanes, repeat_params, BinaryRepeatParams, dst=dst, src0=src0, src1=src1
        )
        core(name).elementwise(name, *tensors, lanes)

    return _named(instruction, name, formula)


def _with_scalar(name: str, formula: str) -> Callable[..., None]:
    def instruction(
        dst: LocalTensor,
        src: LocalTensor,
        scalar: float,
        count: Mask | None = None,
        repeat_times: int | None = None,
        repeat_params: UnaryRepeatParams | None = None,
        *,
        mask: Mask | None = None,
    ) -> None:
        lanes = extent(name, count, mask, repeat_times)
        tensors = operands(name, lanes, repeat_params, UnaryRepeatParams, dst=dst, src=src)
        core(name).elementwise(name, *tensors, arguments.scalar(name, "scalar", scalar), lanes)

    return _named(instruction, name, formula)


copy = _unary("copy", "src")
abs = _unary("abs", "|src|")
relu = _unary("relu", "max(src, 0)")
exp = _unary("exp", "exp(src)")
ln = _unary("ln", "ln(src)")
sqrt = _unary("sqrt", "sqrt(src)")
rsqrt = _unary("rsqrt", "1 / sqrt(src)")
reciprocal = _unary("reciprocal", "1 / src")
bitwise_not = _unary("bitwise_not", "~src")
tanh = _unary("tanh", "tanh(src)")
erf = _unary("erf", "erf(src)")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-src))")
silu = _unary("silu", "src * sigmoid(src)")
gelu = _unary("gelu", "gelu(src), in its tanh form")

add = _binary("add", "src0 + src1")
sub = _binary("sub", "src0 - src1")
mul = _binary("mul", "src0 * src1")
div = _binary("div", "src0 / src1")
max = _binary("max", "max(src0, src1)")
min = _binary("min", "min(src0, src1)")
add_relu = _binary("add_relu", "max(src0 + src1, 0)")
sub_relu = _binary("sub_relu", "max(src0 - src1, 0)")
mul_add_dst = _binary("mul_add_dst", "src0 * src1 + dst")
fused_mul_add = _binary("fused_mul_add", "src0 * dst + src1")
bitwise_and = _binary("bitwise_and", "src0 & src1")
bitwise_or = _binary("bitwise_or", "src0 | src1")

adds = _with_scalar("adds", "src + scalar")
muls = _with_scalar("muls", "src * scalar")
maxs = _with_scalar("maxs", "max(src, scalar)")
mins = _with_scalar("mins", "min(src, scalar)")
axpy = _with_scalar("axpy", "src * scalar + dst")
leaky_relu = _with_scalar("leaky_relu", "src * scalar if src < 0 else src")
shift_left = _with_scalar("shift_left", "src << scalar")
shift_right = _with_scalar("shift_right", "src >> scalar")


def duplicate(
    dst: LocalTensor,
    scalar: float,
    count: Mask | None = None,
    repeat_times: int | None = None,
    dst_blk_stride: int = 1,
    dst_rep_stride: int = 8,
    *,
    mask: Mask | None = None,
) -> None:
    """dst = scalar"""
    name = "duplicate"
    lanes = extent(name, count, mask, repeat_times)
    if repeat_times is None and (dst_blk_stride, dst_rep_stride) != (1, 8):
        raise TypeError(f"{name}: strides go with a mask and repeat_times, not a count")
    target = strided(name, "dst", dst, dst_blk_stride, dst_rep_stride)
    core(name).elementwise(name, target, arguments.scalar(name, "scalar", scalar), None, lanes)


def create_vec_index(dst: LocalTensor, first_value: float, count: int) -> None:
    """dst[i] = first_value + i"""
    name = "create_vec_index"
    first = arguments.scalar(name, "first_value", first_value)
    core(name).count_up(local(name, "dst", dst), first, integer(name, "count", count))


def brcb(
    dst: LocalTensor,
    src: LocalTensor,
    repeat_times: int,
    repeat_params: BrcbRepeatParams | None = None,
) -> None:
    """Each repeat takes eight elements of src, and fills a 32-byte block of dst with each."""
    name = "brcb"
    times = integer(name, "repeat_times", repeat_times)
    (target,) = operands(name, (0, times, None), repeat_params, BrcbRepeatParams, dst=dst)
    core(name).broadcast_blocks(target, local(name, "src", src), times)


def cast(
    dst: LocalTensor,
    src: LocalTensor,
    round_mode: RoundMode,
    count: Mask | None = None,
    repeat_times: int | None = None,
    repeat_params: UnaryRepeatParams | None = None,
    *,
    mask: Mask | None = None,
) -> None:
    """A repeat has as many lanes as 256 bytes hold of the wider type."""
    name = "cast"
    lanes = extent(name, count, mask, repeat_times)
    tensors = operands(name, lanes, repeat_params, UnaryRepeatParams, dst=dst, src=src)
    core(name).cast(*tensors, instance(name, "round_mode", round_mode, RoundMode).name, lanes)


def compare(
    dst: LocalTensor,
    src0: LocalTensor,
    src1: LocalTensor,
    cmp_mode: CMPMODE,
    count: Mask | None = None,
    repeat_times: int | None = None,
    repeat_params: BinaryRepeatParams | None = None,
    *,
    mask: Mask | None = None,
) -> None:
    """Writes one bit for each element, densely and lowest first."""
    name = "compare"
    lanes = extent(name, count, mask, repeat_times)
    sources = operands(name, lanes, repeat_params, BinaryRepeatParams, src0=src0, src1=src1)
    mode = instance(name, "cmp_mode", cmp_mode, CMPMODE).name
    core(name).compare(local(name, "dst", dst), *sources, mode, lanes)


def compare_scalar(
    dst: LocalTensor,
    src: LocalTensor,
    scalar: float,
    cmp_mode: CMPMODE,
    count: Mask | None = None,
    repeat_times: int | None = None,
    repeat_params: UnaryRepeatParams | None = None,
    *,
    mask: Mask | None = None,
) -> None:
    name = "compare_scalar"
    lanes = extent(name, count, mask, repeat_times)
    (source,) = operands(name, lanes, repeat_params, UnaryRepeatParams, src=src)
    value = arguments.scalar(name, "scalar", scalar)
    mode = instance(name, "cmp_mode", cmp_mode, CMPMODE).name
    core(name).compare(local(name, "dst", dst), source, value, mode, lanes)


def select(
    dst: LocalTensor,
    sel_mask: LocalTensor,
    src0: LocalTensor,
    src1: LocalTensor | float,
    sel_mode: SELMODE,
    count: Mask | None = None,
    repeat_times: int | None = None,
    repeat_params: BinaryRepeatParams | None = None,
    *,
    mask: Mask | None = None,
) -> None:
    """dst = src0 where the bit of sel_mask is set, and otherwise src1."""
    name = "select"
    lanes = extent(name, count, mask, repeat_times)
    target, first = operands(name, lanes, repeat_params, BinaryRepeatParams, dst=dst, src0=src0)
    second: Any
    if instance(name, "sel_mode", sel_mode, SELMODE) is SELMODE.VSEL_TENSOR_SCALAR_MODE:
        second = arguments.scalar(name, "src1", src1)
    else:
        (second,) = operands(name, lanes, repeat_params, BinaryRepeatParams, src1=src1)
    same_bits = sel_mode is SELMODE.VSEL_CMPMASK_SPR
    core(name).select(target, local(name, "sel_mask", sel_mask), first, second, same_bits, lanes)
