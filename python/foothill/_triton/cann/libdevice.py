"""`triton.language.extra.cann.libdevice`."""

from typing import Any, NoReturn

import triton
import triton.language as tl
from triton.language.core import builtin

from foothill._triton import language
from foothill._triton.building import Semantic, external, plain


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"triton.language.extra.cann.libdevice.{name} is not implemented")


def _of_floats(semantic: Semantic, symbol: str, *operands: Any) -> Any:
    if not operands[0].dtype.is_floating():
        raise ValueError(f"{symbol}: the operands must be floats, but got {operands[0].dtype}")
    return external(semantic, symbol, operands, operands[0].type)


def _unary(symbol: str) -> Any:
    def call(arg0: Any, _semantic: Semantic = None) -> Any:
        return _of_floats(_semantic, symbol, _semantic.to_tensor(arg0))

    call.__name__ = symbol
    return builtin(call)


def _binary(symbol: str) -> Any:
    def call(arg0: Any, arg1: Any, _semantic: Semantic = None) -> Any:
        operands = _semantic.binary_op_type_checking_impl(plain(arg0), plain(arg1))
        return _of_floats(_semantic, symbol, *operands)

    call.__name__ = symbol
    return builtin(call)


# The interpreter has these.
acos, acosh, asin, asinh, atan, atanh = map(
    _unary, ("acos", "acosh", "asin", "asinh", "atan", "atanh")
)
cosh, sinh, tan, tanh = map(_unary, ("cosh", "sinh", "tan", "tanh"))
expm1, log10, log1p, _logb = map(_unary, ("expm1", "log10", "log1p", "logb"))
cyl_bessel_i0, erfinv, gamma, lgamma = map(_unary, ("cyl_bessel_i0", "erfinv", "gamma", "lgamma"))
nearbyint, rint, round, trunc = map(_unary, ("rint", "rint", "round", "trunc"))
atan2, copysign, div_rz, hypot, pow = map(_binary, ("atan2", "copysign", "div_rz", "hypot", "pow"))

# Triton has these.
abs, ceil, cos, erf, floor, sin = tl.abs, tl.ceil, tl.cos, tl.erf, tl.floor, tl.sin
exp, exp2, fast_expf, log, log2 = tl.exp, tl.exp2, tl.exp, tl.log, tl.log2
div_rn, fast_dividef, fdiv, fma, umulhi = tl.div_rn, tl.fdiv, tl.fdiv, tl.fma, tl.umulhi
rsqrt, sqrt, sqrt_rn = tl.rsqrt, tl.sqrt, tl.sqrt_rn
flip = language.flip


@triton.jit
def reciprocal(arg0: tl.tensor) -> tl.tensor:
    return (1 / arg0).to(arg0.dtype)


@triton.jit
def relu(arg0: tl.tensor) -> tl.tensor:
    return tl.where(arg0 < 0, tl.zeros_like(arg0), arg0)


@triton.jit
def fmod(arg0: tl.tensor, arg1: tl.tensor) -> tl.tensor:
    return arg0 % arg1


@triton.jit
def isnan(arg0: tl.tensor) -> tl.tensor:
    return arg0 != arg0


@triton.jit
def isinf(arg0: tl.tensor) -> tl.tensor:
    return tl.abs(arg0) == float("inf")


@triton.jit
def isfinited(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


finitef = isfinited


@triton.jit
def ilogb(arg0: tl.tensor) -> tl.tensor:
    return _logb(arg0)


@triton.jit
def ldexp(arg0: tl.tensor, arg1: tl.tensor) -> tl.tensor:
    # In two steps, since the power alone may be out of range.
    half = tl.floor(tl.cast(arg1, tl.float32) / 2)
    return (arg0 * tl.exp2(half) * tl.exp2(arg1 - half)).to(arg0.dtype)


@builtin
def float_as_int(arg0: Any, _semantic: Semantic = None) -> Any:
    value = _semantic.to_tensor(arg0)
    return _semantic.bitcast(value, tl.core.get_int_dtype(value.dtype.primitive_bitwidth, True))


@triton.jit
def signbit(arg0: tl.tensor) -> tl.tensor:
    return float_as_int(arg0) < 0


@triton.jit
def nextafter(arg0: tl.tensor, arg1: tl.tensor) -> tl.tensor:
    bits = float_as_int(arg0)
    # Neighbouring floats of one sign have neighbouring codes.
    neighbour = tl.where((arg1 > arg0) == (arg0 > 0), bits + 1, bits - 1)
    least = copysign(tl.cast(1, bits.dtype).to(arg0.dtype, bitcast=True), arg1)
    moved = tl.where(arg0 == 0, least, neighbour.to(arg0.dtype, bitcast=True))
    return tl.where(isnan(arg0) | isnan(arg1), arg0 + arg1, tl.where(arg0 == arg1, arg1, moved))
