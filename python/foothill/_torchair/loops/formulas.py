"""What each operator that can be fused computes, as terms.

A formula takes its operator's arguments in the schema's order, with a term for each tensor and each
symbolic number. It computes in float32, and its result is then rounded to the operator's dtype.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch

from foothill import _C
from foothill._C import Sink
from foothill._torch import dispatcher
from foothill._torch.symbolic_shapes import traced_size
from foothill._torchair.loops.terms import Operand, Result, Term, apply, rounded, term
from foothill._torchair.passes.nodes import aten

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_BOOL = (torch.bool,)
_FLOATS_AND_BOOL = (*FLOATS, torch.bool)
# A thread holds several rows this wide in its L2 cache.
_MAX_WHOLE_ROW = 1 << 15
_MAX_PARTS = 8

_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnfusableError(Exception):
    """The operator must run by itself with these arguments."""


@dataclasses.dataclass(frozen=True)
class Formula:
    """`function` returns a term or a result, or for several results a tuple of them."""

    function: Callable[..., Any]
    takes: Collection[torch.dtype]
    gives: Collection[torch.dtype]
    reduces: bool  # The loop has the rows of the first argument, which a result may lack.


FORMULAS: dict[Any, Formula] = {}


def require(condition: object) -> None:
    if not condition:
        raise UnfusableError


def _formula(
    *operators: Any,
    takes: Collection[torch.dtype] = FLOATS,
    gives: Collection[torch.dtype] = FLOATS,
    reduces: bool = False,
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        FORMULAS.update(dict.fromkeys(operators, Formula(function, takes, gives, reduces)))
        return function

    return register


def _where(condition: Term, chosen: Operand, other: Operand) -> Term:
    return apply("where", condition, chosen, other)


def _truth(x: Term) -> Term:
    return x if getattr(x.fake, "dtype", None) == torch.bool else apply("ne", x, 0)


def _refuse_channels_last(memory_format: torch.memory_format | None) -> None:
    require(memory_format in (None, torch.contiguous_format, torch.preserve_format))


# Arithmetic

for _name in (
    *("neg", "abs", "sign", "relu", "floor", "ceil", "trunc", "round", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "silu"),
    *("maximum", "minimum"),
):
    _formula(getattr(aten, _name).default)(functools.partial(apply, _name))
_formula(aten.sgn.default)(functools.partial(apply, "sign"))
_formula(aten.reciprocal.default)(lambda x: 1 / x)
_formula(aten.addcmul.default)(lambda x, a, b, value: apply("multiply_add", value * a, b, x))
_formula(aten.addcdiv.default)(lambda x, a, b, value: x + value * a / b)


@_formula(aten.add.Tensor, aten.add.Scalar, takes=_FLOATS_AND_BOOL)
def _add(x: Operand, other: Operand, alpha: Operand) -> Term:
    return apply("add", x, other) if alpha == 1 else apply("multiply_add", other, alpha, x)


@_formula(aten.sub.Tensor, aten.sub.Scalar)
def _sub(x: Operand, other: Operand, alpha: Operand) -> Term:
    return apply("sub", x, other) if alpha == 1 else apply("multiply_add", other, -alpha, x)


_formula(aten.rsub.Tensor, aten.rsub.Scalar)(lambda x, other, alpha: _sub(other, x, alpha))
_formula(aten.mul.Tensor, aten.mul.Scalar, takes=_FLOATS_AND_BOOL)(functools.partial(apply, "mul"))
_formula(aten.div.Tensor, aten.div.Scalar, takes=_FLOATS_AND_BOOL)(functools.partial(apply, "div"))


@_formula(aten.pow.Tensor_Scalar)
def _pow(x: Term, exponent: Operand) -> Term:
    powers: dict[Operand, Term] = {
        1: x,
        2: x * x,
        3: x * x * x,
        -1: 1 / x,
        -2: 1 / (x * x),
        0.5: apply("sqrt", x),
        -0.5: apply("rsqrt", x),
    }
    require(exponent in powers)
    return powers[exponent]


@_formula(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.hardtanh.default)
def _clamp(x: Term, low: "Operand | None", high: "Operand | None" = None) -> Term:
    require(low is not None or high is not None)
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


_formula(aten.clamp_max.default)(lambda x, high: _clamp(x, None, high))


# Copies


@_formula(dispatcher.TO_COPY, takes=_FLOATS_AND_BOOL, gives=_FLOATS_AND_BOOL)
def _to_copy(x: Term, dtype: torch.dtype | None, *options: Any) -> Term:
    require(dtype is None or dtype in _FLOATS_AND_BOOL)
    _refuse_channels_last(options[-1])
    return _truth(x) if dtype == torch.bool else rounded(x, dtype)


@_formula(aten.clone.default, takes=_FLOATS_AND_BOOL, gives=_FLOATS_AND_BOOL)
def _clone(x: Term, memory_format: torch.memory_format | None) -> Term:
    _refuse_channels_last(memory_format)
    return x


# Comparisons and logic


def _promoted(*operands: Operand) -> list[Term]:
    """As in PyTorch, a number takes a tensor's dtype, and a 0-d tensor that of a larger one."""

    def weight(each: Term) -> int:
        return 0 if each.fake is None else 1 if each.fake.dim() == 0 else 2

    terms = list(map(term, operands))
    leader = max(terms, key=weight)
    dtype = getattr(leader.fake, "dtype", None)
    return [rounded(each, dtype) if weight(each) < weight(leader) else each for each in terms]


def _compare(name: str, swaps: bool, x: Term, other: Operand) -> Term:
    a, b = _promoted(x, other)
    return apply(name, b, a) if swaps else apply(name, a, b)


for _name, _step in {
    "eq": "eq",
    "ne": "ne",
    "lt": "lt",
    "le": "le",
    "gt": "lt",
    "ge": "le",
}.items():
    _packet = getattr(aten, _name)
    _formula(_packet.Tensor, _packet.Scalar, takes=_FLOATS_AND_BOOL, gives=_BOOL)(
        functools.partial(_compare, _step, _name != _step)
    )

for _name, _step in {"and": "minimum", "or": "maximum", "xor": "ne"}.items():
    _operators = getattr(aten, f"logical_{_name}").default, getattr(aten, f"bitwise_{_name}").Tensor
    _formula(*_operators, takes=_BOOL, gives=_BOOL)(functools.partial(apply, _step))

_formula(aten.logical_not.default, aten.bitwise_not.default, takes=_BOOL, gives=_BOOL)(
    lambda x: 1 - x
)
_formula(aten.isnan.default, gives=_BOOL)(lambda x: apply("ne", x, x))
_formula(aten.where.self, takes=_FLOATS_AND_BOOL, gives=_FLOATS_AND_BOOL)(_where)


@_formula(aten.masked_fill.Scalar, takes=_FLOATS_AND_BOOL)
def _masked_fill(x: Term, mask: Term, value: Operand) -> Term:
    require(getattr(mask.fake, "dtype", None) == torch.bool)
    return _where(mask, value, x)


# Activations and their derivatives

_formula(aten.leaky_relu.default)(lambda x, slope: _where(x > 0, x, x * slope))
_formula(aten.hardsigmoid.default)(lambda x: _clamp(x + 3, 0, 6) / 6)
_formula(aten.hardswish.default)(lambda x: x * _clamp(x + 3, 0, 6) / 6)
_formula(aten.mish.default)(lambda x: x * apply("tanh", apply("log1p", apply("exp", x))))
_formula(aten.threshold_backward.default)(lambda dy, x, limit: _where(x <= limit, 0, dy))
_formula(aten.sigmoid_backward.default)(lambda dy, y: dy * (1 - y) * y)
_formula(aten.tanh_backward.default)(lambda dy, y: dy * (1 - y * y))
_formula(aten.native_dropout_backward.default, takes=_FLOATS_AND_BOOL)(
    lambda dy, kept, scale: dy * kept * scale
)


@_formula(aten.softplus.default)
def _softplus(x: Term, beta: Operand, limit: Operand) -> Term:
    return _where(x * beta > limit, x, apply("log1p", apply("exp", x * beta)) / beta)


@_formula(aten.elu.default)
def _elu(x: Term, alpha: Operand, scale: Operand, input_scale: Operand) -> Term:
    return _where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


@_formula(aten.silu_backward.default)
def _silu_backward(dy: Term, x: Term) -> Term:
    gate = apply("sigmoid", x)
    return dy * gate * (1 + x * (1 - gate))


GELUS = (aten.gelu.default, aten.gelu_backward.default)


def _is_exact(approximate: str) -> bool:
    require(approximate in ("none", "tanh"))
    return approximate == "none" and _C.follows_pytorch()


def _normal_cdf(x: Term) -> Term:
    return (apply("erf", x * math.sqrt(0.5)) + 1) * 0.5


@_formula(aten.gelu.default)
def _gelu(x: Term, approximate: str) -> Term:
    return x * _normal_cdf(x) if _is_exact(approximate) else apply("gelu_tanh", x)


@_formula(aten.gelu_backward.default)
def _gelu_backward(dy: Term, x: Term, approximate: str) -> Term:
    if not _is_exact(approximate):
        return apply("gelu_tanh_backward", x, dy)
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return dy * (_normal_cdf(x) + x * density)


# Operators along the last axis


def _require_last_axis(x: Term, dims: Sequence[int] | None) -> None:
    """A single row would leave the threads idle, and a very wide one the cache."""
    require(x.fake is not None and x.fake.dim() >= 2)
    require([dim % x.fake.dim() for dim in dims or ()] == [x.fake.dim() - 1])
    require(traced_size(x.fake.shape[-1]) <= _MAX_WHOLE_ROW)


def _summed(
    name: str,
    x: Term,
    dims: Sequence[int] | None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Result:
    require(x.fake is not None and x.fake.dim() > 0)
    rank, is_mean = x.fake.dim(), name == "mean"
    axes = sorted(dim % rank for dim in dims or range(rank))
    if axes == list(range(rank)):
        return Result(rounded(x, dtype), Sink.MEAN if is_mean else Sink.SUM)
    if axes == list(range(rank - 1)):
        return Result(rounded(x, dtype), Sink.COLUMN_MEANS if is_mean else Sink.COLUMN_SUMS)
    _require_last_axis(x, dims)
    return Result(apply(name, rounded(x, dtype)))


_formula(aten.sum.dim_IntList, reduces=True)(functools.partial(_summed, "sum"))
_formula(aten.mean.dim, reduces=True)(functools.partial(_summed, "mean"))
_formula(aten.sum.default, reduces=True)(lambda x, dtype: _summed("sum", x, None, dtype=dtype))
_formula(aten.mean.default, reduces=True)(lambda x, dtype: _summed("mean", x, None, dtype=dtype))


def _extreme(name: str, x: Term, dims: Sequence[int], keepdim: bool) -> Term:
    _require_last_axis(x, dims)
    return apply(name, x)


_formula(aten.amax.default, reduces=True)(functools.partial(_extreme, "amax"))
_formula(aten.amin.default, reduces=True)(functools.partial(_extreme, "amin"))


@_formula(aten.linalg_vector_norm.default, reduces=True)
def _norm(x: Term, order: Operand, dims: Sequence[int] | None, *_: Any) -> Term:
    require(order == 2)
    _require_last_axis(x, dims)
    return apply("sqrt", apply("sum", x * x))


def _centred(x: Term) -> tuple[Term, Term, Term]:
    """`x` less its mean, the mean, and the variance."""
    mean = apply("mean", x)
    centred = x - mean
    return centred, mean, apply("mean", centred * centred)


@_formula(aten.var_mean.correction, reduces=True)
def _var_mean(x: Term, dims: Sequence[int] | None, correction: Any, _: bool) -> tuple[Term, Term]:
    _require_last_axis(x, dims)
    mean, variance = _centred(x)[1:]
    if correction == 0:
        return variance, mean
    width, lost = x.fake.shape[-1], 1 if correction is None else correction
    require(isinstance(width, int) and not isinstance(lost, Term) and width > lost)
    return variance * (width / (width - lost)), mean


_formula(aten.var.correction, reduces=True)(lambda *arguments: _var_mean(*arguments)[0])


def _require_layer_norm(x: Term, shape: Sequence[Any], *parameters: Term | None) -> None:
    _require_last_axis(x, range(-len(shape), 0))
    for parameter in filter(None, parameters):
        require(parameter.fake.dtype in (x.fake.dtype, torch.float32))


@_formula(aten.native_layer_norm.default, reduces=True)
def _layer_norm(
    x: Term, shape: Sequence[Any], weight: Term | None, bias: Term | None, eps: Operand
) -> tuple[Term, Term, Term]:
    _require_layer_norm(x, shape, weight, bias)
    centred, mean, variance = _centred(x)
    rstd = apply("rsqrt", variance + eps)
    y = centred * rstd
    if weight and bias:
        return apply("multiply_add", y, weight, bias), mean, rstd
    return y * weight if weight else y + bias if bias else y, mean, rstd


@_formula(aten.native_layer_norm_backward.default, reduces=True)
def _layer_norm_backward(
    dy: Term, x: Term, shape: Sequence[Any], mean: Term, rstd: Term, weight: Term | None, *_: Any
) -> tuple[Term, Result, Result]:
    _require_layer_norm(x, shape, weight)
    normal = (x - mean) * rstd
    scaled = dy * weight if weight else dy
    dx = (scaled - apply("mean", scaled) - normal * apply("mean", scaled * normal)) * rstd
    return dx, Result(dy * normal, Sink.COLUMN_SUMS), Result(dy, Sink.COLUMN_SUMS)


@_formula(dispatcher.SOFTMAX)
def _softmax(x: Term, dim: int, _: object = None) -> Term:
    _require_last_axis(x, [dim])
    powers = apply("exp", x - apply("amax", x))
    return powers * (1 / apply("sum", powers))


@_formula(dispatcher.SAFE_SOFTMAX)
def _safe_softmax(x: Term, dim: int, dtype: torch.dtype | None) -> Term:
    require(dtype in (None, torch.float32))
    return _where(apply("eq", apply("amax", x), -math.inf), 0, _softmax(x, dim))


@_formula(dispatcher.LOG_SOFTMAX)
def _log_softmax(x: Term, dim: int, _: bool) -> Term:
    _require_last_axis(x, [dim])
    shifted = x - apply("amax", x)
    return shifted - apply("log", apply("sum", apply("exp", shifted)))


@_formula(dispatcher.SOFTMAX_BACKWARD)
def _softmax_backward(dy: Term, y: Term, dim: int, _: torch.dtype) -> Term:
    _require_last_axis(y, [dim])
    return (dy - apply("sum", dy * y)) * y


@_formula(dispatcher.LOG_SOFTMAX_BACKWARD)
def _log_softmax_backward(dy: Term, y: Term, dim: int, _: torch.dtype) -> Term:
    _require_last_axis(y, [dim])
    return dy - apply("exp", y) * apply("sum", dy)


@_formula(aten.cat.default)
def _cat(parts: Sequence[Term], dim: int) -> Term:
    require(len(parts) <= _MAX_PARTS)
    for part in parts:
        _require_last_axis(part, [dim])
    return functools.reduce(functools.partial(apply, "cat"), parts)


@_formula(aten.slice_backward.default)
def _slice_backward(dy: Term, shape: Sequence[Any], dim: int, *bounds: Any) -> Term:
    _require_last_axis(dy, [dim])
    require(not any(isinstance(each, Term) for each in (shape[-1], *bounds)))
    start, end, step = slice(*bounds).indices(shape[-1])
    require(step == 1 and shape[-1] <= _MAX_WHOLE_ROW)
    dy = apply("cat", apply("expand", 0, start), dy) if start else dy
    return apply("cat", dy, apply("expand", 0, shape[-1] - end)) if end < shape[-1] else dy


# Views, which a loop takes of its own values

_formula(aten.alias.default, aten.detach.default)(lambda x: x)


@_formula(aten.slice.Tensor)
def _slice(
    x: Term, dim: int, start: "Operand | None", end: "Operand | None", step: Operand
) -> Term:
    _require_last_axis(x, [dim])
    require(step == 1)
    return apply("slice", x, start or 0, math.inf if end is None else end)


@_formula(aten.expand.default)
def _expand(x: Term, shape: Sequence[Operand], _: bool) -> Term:
    return x if not shape or shape[-1] == -1 else apply("expand", x, shape[-1])
