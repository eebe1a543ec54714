"""Comparisons of an operator, and of its gradients, with a definition in float64."""

import pytest
import torch
from low_precision import BF16, FP16, FP32

every_float = pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)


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
