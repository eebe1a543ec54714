"""The norms in float64, and the inputs that their tests share."""

import torch
from float64_checks import assert_rounds

ATOL = 2e-5
EPSILON = 1e-3
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32]
# (x, the number of its dimensions that gamma has): ragged ends, several pieces, several bands.
SHAPES = [((3, 1), 1), ((37,), 1), ((70, 131), 1), ((2, 3, 5, 7), 2), ((2, 9001), 1)]


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape).to(dtype).npu()


def wide(tensor):
    return tensor.detach().cpu().double()


def randoms(dtype, *shapes):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def rms_norm(x, gamma, epsilon=EPSILON):
    dims = tuple(range(-gamma.dim(), 0))
    rstd = (x.double().square().mean(dims, keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def statistics(x, dims, epsilon):
    mean = x.mean(dims, keepdim=True)
    return mean, ((x - mean).square().mean(dims, keepdim=True) + epsilon) ** -0.5


def gradients(definition, dy, *inputs):
    exact = [x.double().requires_grad_() for x in inputs]
    return torch.autograd.grad(definition(*exact), exact, dy.double())


def assert_rounded(actual, expected, dtype):
    """Within half a unit in the last place, and a few float32 roundings."""
    assert actual.dtype == dtype
    info = torch.finfo(dtype)
    rtol, atol = info.eps / 2 + 5e-7, info.smallest_normal * info.eps
    torch.testing.assert_close(wide(actual), expected, rtol=rtol, atol=atol)


def assert_all_round(results, expected):
    for actual, exact in zip(results, expected, strict=True):
        assert_rounds(actual, exact, ATOL)
