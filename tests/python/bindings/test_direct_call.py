"""The short way into an operator must behave as torch.ops does. Each test compares the two."""

import numpy as np
import pytest
import torch
import torch_npu
from torch.overrides import TorchFunctionMode

from foothill import _C
from foothill._torch.dispatcher import shorten_calls

SCHEMA = (
    "echo(Tensor x, Tensor? y=None, int n=3, float f=1.5, bool b=False, *, str s='a', "
    "int[]? ints=None, SymInt[] sizes=[1], Tensor[]? more=None, ScalarType? dtype=None, "
    "Scalar other=2) -> (Tensor, int, Tensor[])"
)
X = torch.ones(2)


@pytest.fixture
def echo():
    """The operator by both ways, and the arguments that its kernel has seen."""
    seen = []

    def kernel(x, *args, **kwargs):
        seen.append(repr((x, args, kwargs)))
        if x.numel() == 0:
            raise IndexError("empty")
        return x + 1, 7, [x + 2]

    with torch.library._scoped_library("direct", "DEF") as library:
        library.define(SCHEMA)
        library.impl("echo", kernel, "CompositeImplicitAutograd")
        operator = torch.ops.direct.echo
        general, before = operator._op, hash(operator)
        assert hash(shorten_calls(operator)) == before
        yield operator, general, seen


def outcome(function, args, kwargs):
    try:
        return repr(function(*args, **kwargs))
    except Exception as error:
        return type(error), str(error)


PLAIN = [
    ((X,), {}),
    ((torch.nn.Parameter(X), X, -(2**63), 2.5, True), {"s": "b", "ints": (1, 2), "more": [X, X]}),
    ((), {"x": X, "y": None, "n": torch.int8, "dtype": torch.half, "ints": []}),
    ((torch.ones(0),), {}),
]
OTHER = [
    ((X, None, np.int64(4), 2, 1), {}),
    ((X, None, True), {"s": "é", "sizes": torch.Size([2]), "other": 1j}),
    ((X, None, 2**63), {}),
    ((X, None, None), {}),
    ((X, None, 1.5), {}),
    ((X, None, 3, 1.5, False, "too many"), {}),
    ((None,), {}),
    ((), {}),
    ((X,), {"x": X}),
    ((X,), {"unknown": 1}),
    ((X,), {"ints": [1, None]}),
    ((X,), {"more": X}),
]


@pytest.mark.parametrize(("args", "kwargs"), PLAIN + OTHER)
def test_results_and_errors_are_the_same(echo, args, kwargs):
    direct, general, seen = echo
    assert outcome(direct, args, kwargs) == outcome(general, args, kwargs)
    assert seen[:1] == seen[1:]


@pytest.mark.parametrize(("args", "kwargs"), PLAIN[:3])
def test_plain_calls_take_the_short_way(echo, args, kwargs):
    assert _C.DirectCall("direct::echo", "", None)(*args, **kwargs)[1] == 7


def test_subclasses_and_modes_still_intercept(echo):
    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    direct = echo[0]
    assert direct(X, more=[X.as_subclass(Subclass)]) is direct
    with Mode():
        intercepted = direct(X)
    assert intercepted is direct


def test_later_overloads_gradients_and_torchscript():
    x = torch.ones(4, 4, device="npu", requires_grad=True)
    cast = torch_npu.npu_format_cast(x, 29)
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(x, cast)) == 29
    cast.sum().backward()
    assert x.grad.sum().item() == 16

    def to_nz(x):
        return torch_npu.npu_format_cast(x, 29)

    assert torch_npu.get_npu_format(torch.jit.script(to_nz)(x.detach())) == 29
