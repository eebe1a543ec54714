"""Comparisons of an operator, and of its gradients, with a definition in float64."""

import pytest
import torch
from low_precision import (
    BF16,
    FP16,
    FP32,
    assert_same,
    decoded,
    microscaled,
    paired,
    per_element,
    powers_of_two,
    rounded,
)

every_float = pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)


def swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return torch.nn.functional.silu(gate) * up


def assert_rounds(actual, exact, atol=2e-6):
    """`actual` is `exact` rounded once, give or take float32 arithmetic."""
    rtol = torch.finfo(actual.dtype).eps / 2 + 5e-6
    actual, exact = actual.detach().cpu().double(), exact.detach()
    torch.testing.assert_close(actual, exact, rtol=rtol, atol=atol, equal_nan=True)


def check_with_gradients(operator, definition, *inputs, atol=2e-6):
    ours = [x.npu().requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    y, expected = operator(*ours), definition(*exact)
    assert y.dtype == inputs[0].dtype
    assert_rounds(y, expected, atol)
    dy = torch.randn(y.shape).to(y.dtype)
    y.backward(dy.npu())
    expected.backward(dy.double())
    for x, reference in zip(ours, exact, strict=True):
        assert_rounds(x.grad, reference.grad, atol)


def assert_encodes(codes, exact, dtype, mode="rint"):
    """`codes` are `exact` quantised, give or take float32 arithmetic."""
    slack = exact.abs() * 2e-5 + 2e-5
    actual = decoded(codes, dtype)
    assert actual.shape == exact.shape
    assert (actual >= rounded(exact - slack, dtype, mode)).all()
    assert (actual <= rounded(exact + slack, dtype, mode)).all()


def assert_microscales(codes, scales, exact, dtype, bound=None, axis=-1):
    """The results of an MX operator are those of `exact`, for blocks along `axis`, -1 or -2."""
    block = (1, 32) if axis == -1 else (32, 1)
    _, exponents = microscaled(exact, dtype, block, bound)
    assert_same(scales, paired(exponents, axis))
    assert_encodes(codes, exact / per_element(powers_of_two(exponents), exact.shape, block), dtype)
