import pytest
import samples
import torch
import torch_npu
from float64_checks import every_float
from low_precision import call, ones
from norm_reference import (
    EPSILON,
    FLOATS,
    SHAPES,
    assert_all_round,
    assert_rounded,
    randn,
    randoms,
    rms_norm,
    wide,
)
from refusals import assert_refuses, refusals
from samples import arguments_of, half, single, trained


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm(tier, dtype):
    for shape, dims in SHAPES:
        for gamma_dtype in {dtype, torch.float32}:
            x, gamma = randn(shape, dtype=dtype), randn(shape[-dims:], dtype=gamma_dtype)
            y, rstd = torch_npu.npu_rms_norm(x, gamma, EPSILON)
            expected, expected_rstd = rms_norm(wide(x), wide(gamma))
            assert_rounded(y, expected, dtype)
            assert_rounded(rstd, expected_rstd, torch.float32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients(tier, dtype):
    for shape, dims in SHAPES:
        x, gamma = randn(shape, dtype=dtype), randn(shape[-dims:], dtype=torch.float32)
        dy = randn(shape, dtype=dtype)
        y, rstd = torch_npu.npu_rms_norm(x.requires_grad_(), gamma.requires_grad_(), EPSILON)
        assert not rstd.requires_grad
        dx, dgamma = torch.autograd.grad(y, (x, gamma), dy)
        exact = [wide(x).requires_grad_(), wide(gamma).requires_grad_()]
        expected = torch.autograd.grad(rms_norm(*exact)[0], exact, wide(dy))
        rtol = torch.finfo(dtype).eps
        torch.testing.assert_close(wide(dx), expected[0], rtol=rtol, atol=1e-5)
        torch.testing.assert_close(wide(dgamma), expected[1], rtol=1e-5, atol=1e-5)


def test_the_gradient_of_a_half_gamma_is_half():
    gamma = randn(8).requires_grad_()
    torch_npu.npu_rms_norm(randn(4, 8), gamma)[0].sum().backward()
    assert gamma.grad.dtype == torch.float16


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_stays_in_its_row(tier, dtype):
    x = randn(3, 70, dtype=dtype)
    x[1, 5] = torch.nan
    y, _ = torch_npu.npu_rms_norm(x, randn(70, dtype=dtype))
    assert y.isnan().sum(1).tolist() == [0, 70, 0]


def test_no_rows():
    x, gamma = randn(0, 8).requires_grad_(), randn(8).requires_grad_()
    y, rstd = torch_npu.npu_rms_norm(x, gamma)
    assert (y.shape, rstd.shape) == ((0, 8), (0, 1))
    y.sum().backward()
    assert gamma.grad.tolist() == [0] * 8


def test_results_do_not_depend_on_the_threads():
    x, dy, gamma = randn(300, 1000), randn(300, 1000), randn(1000)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            y, rstd = torch_npu.npu_rms_norm(x, gamma)
            results.append((y, *torch_npu.npu_rms_norm_backward(dy, x, gamma, rstd)))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@every_float
def test_gemma_rms_norm(tier, dtype):
    x, gamma = randoms(dtype, (5, 77), 77)
    assert_all_round(
        call(torch_npu.npu_gemma_rms_norm, x, gamma), rms_norm(x, gamma.double() + 1, 1e-6)
    )


@refusals(("name", "changes", "message"), [
    ("npu_rms_norm", lambda: {"gamma": None}, "gamma must be a tensor, but got None"),
    ("npu_rms_norm", lambda: {"self": ones(2).cpu(), "gamma": ones(2).cpu()}, "Expected NPU"),
    ("npu_rms_norm", lambda: {"gamma": half(32).cpu()}, "same device"),
    ("npu_rms_norm", lambda: {"gamma": half(32).bfloat16()}, "or float32, but got bfloat16"),
    ("npu_rms_norm", lambda: {"self": ones(32)}, "gamma must be float32, but got float16"),
    ("npu_rms_norm", lambda: {"gamma": half(7)}, "gamma must have shape [32], but got [7]"),
    ("npu_rms_norm", lambda: {"gamma": half(1, 3, 32)}, "should not be bigger"),
    ("npu_rms_norm_backward", lambda: {"rstd": ones(8)}, "rstd must have shape"),
    ("npu_gemma_rms_norm", lambda: {"gamma": ones(8)}, "gamma must be float16"),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


SAMPLES = {
    "npu.npu_rms_norm": lambda: samples.call(trained(half(3, 32)), trained(half(32))),
    "npu.npu_rms_norm_backward": lambda: samples.call(
        half(3, 32), half(3, 32), half(32), single(3, 1)
    ),
    "npu.npu_gemma_rms_norm": lambda: samples.call(half(3, 8), half(8)),
}
STATISTICS = {"npu.npu_rms_norm": {1}}
