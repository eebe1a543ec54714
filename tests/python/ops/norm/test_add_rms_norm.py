"""The RMSNorm family against float64."""

import pytest
import samples
import torch
import torch_npu

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32]
# (x, the number of its dimensions that gamma has): ragged ends, several pieces, several bands.
SHAPES = [((3, 1), 1), ((37,), 1), ((70, 131), 1), ((2, 3, 5, 7), 2), ((2, 9001), 1)]
EPSILON = 1e-3


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape).to(dtype).npu()


def wide(tensor):
    return tensor.detach().cpu().double()


def reference(x, gamma):
    dims = tuple(range(-gamma.dim(), 0))
    rstd = (x.square().mean(dims, keepdim=True) + EPSILON).rsqrt()
    return x * rstd * gamma, rstd


def assert_rounded(actual, expected, dtype):
    """Within half a unit in the last place, and a few float32 roundings."""
    assert actual.dtype == dtype
    info = torch.finfo(dtype)
    rtol, atol = info.eps / 2 + 5e-7, info.smallest_normal * info.eps
    torch.testing.assert_close(wide(actual), expected, rtol=rtol, atol=atol)


def assert_codes(actual, exact, lowest=-128, highest=127):
    """Only a value within float32's error of a tie may round the other way."""
    assert (wide(actual) - exact.clamp(lowest, highest)).abs().max() <= 0.5001


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm(tier, dtype):
    for shape, dims in SHAPES:
        for gamma_dtype in {dtype, torch.float32}:
            x, gamma = randn(shape, dtype=dtype), randn(shape[-dims:], dtype=gamma_dtype)
            y, rstd = torch_npu.npu_rms_norm(x, gamma, EPSILON)
            expected, expected_rstd = reference(wide(x), wide(gamma))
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
        expected = torch.autograd.grad(reference(*exact)[0], exact, wide(dy))
        rtol = torch.finfo(dtype).eps
        torch.testing.assert_close(wide(dx), expected[0], rtol=rtol, atol=1e-5)
        torch.testing.assert_close(wide(dgamma), expected[1], rtol=1e-5, atol=1e-5)


def test_the_gradient_of_a_half_gamma_is_half():
    gamma = randn(8).requires_grad_()
    torch_npu.npu_rms_norm(randn(4, 8), gamma)[0].sum().backward()
    assert gamma.grad.dtype == torch.float16


@pytest.mark.parametrize("dtype", FLOATS)
def test_add_rms_norm_and_cast(tier, dtype):
    for shape, dims in SHAPES:
        x1, x2, gamma = (randn(s, dtype=dtype) for s in (shape, shape, shape[-dims:]))
        total = (wide(x1) + wide(x2)).to(dtype)
        expected, expected_rstd = reference(total.double(), wide(gamma))
        results = [torch_npu.npu_add_rms_norm(x1, x2, gamma, EPSILON)]
        if dtype in HALVES:
            as_float, *usual = torch_npu.npu_add_rms_norm_cast(x1, x2, gamma, EPSILON)
            assert_rounded(as_float, expected, torch.float32)
            results.append(usual)
        for y, rstd, x in results:
            assert_rounded(y, expected, dtype)
            assert_rounded(rstd, expected_rstd, torch.float32)
            assert torch.equal(x.cpu(), total)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("div_mode", [True, False])
def test_static_quantization(tier, dtype, div_mode):
    half = dtype == torch.float16
    for shape, dims in SHAPES:
        tail = shape[-dims:]
        x1, x2, gamma, beta = (randn(s, dtype=dtype) for s in (shape, shape, tail, tail))
        steps = torch.rand(2, *tail) / 50 + 0.01
        scales = (steps if div_mode else 1 / steps).to(torch.float32 if half else dtype).npu()
        zeros = torch.randint(-9, 9, (2, *tail)).to(torch.int32 if half else dtype).npu()
        *codes, x = torch_npu.npu_add_rms_norm_quant(
            *(x1, x2, gamma, scales[0], zeros[0], beta, scales[1], zeros[1]),
            epsilon=EPSILON,
            div_mode=div_mode,
        )
        y = reference(wide(x1) + wide(x2), wide(gamma))[0] + wide(beta)
        for actual, scale, zero in zip(codes, wide(scales), wide(zeros), strict=True):
            assert actual.dtype == torch.int8
            assert_codes(actual, (y / scale if div_mode else y * scale) + zero)
        assert torch.equal(x, x1 + x2)


def test_static_quantization_to_float8(ascend950):
    x1, x2, gamma = (randn(s, dtype=torch.float32) for s in ((5, 33), (5, 33), (33,)))
    scales = torch.full((33,), 0.25).npu()
    y1, y2, _ = torch_npu.npu_add_rms_norm_quant(
        x1, x2, gamma, scales, None, epsilon=EPSILON, dst_type=torch.float8_e4m3fn
    )
    expected = reference(wide(x1) + wide(x2), wide(gamma))[0] * 4
    assert torch.equal(wide(y1), expected.to(torch.float8_e4m3fn).double())
    assert wide(y2).isnan().all()


@pytest.mark.parametrize("dtype", HALVES)
def test_dynamic_quantization(tier, dtype):
    for shape in [(3, 1), (2, 35, 131), (2, 9001)]:
        x1, x2 = randn(2, *shape, dtype=dtype)
        gamma, beta, *smooth = randn(4, shape[-1], dtype=dtype)
        y1, y2, x, scale1, scale2 = torch_npu.npu_add_rms_norm_dynamic_quant(
            *(x1, x2, gamma),
            smooth_scale1=smooth[0],
            smooth_scale2=smooth[1],
            beta=beta,
            epsilon=EPSILON,
        )
        y = reference(wide(x1) + wide(x2), wide(gamma))[0] + wide(beta)
        for codes, scale, factors in [(y1, scale1, smooth[0]), (y2, scale2, smooth[1])]:
            smoothed = y * wide(factors)
            expected = smoothed.abs().amax(-1) / 127
            torch.testing.assert_close(wide(scale), expected, rtol=1e-6, atol=1e-8)
            assert_codes(codes, smoothed / expected[..., None])
        assert torch.equal(x, x1 + x2)


def test_dynamic_quantization_to_int4_in_the_second_output_alone():
    x1, x2, gamma = randn(3, 24), randn(3, 24), randn(24)
    x1[1] = x2[1] = 0
    y1, y2, _, scale1, scale2 = torch_npu.npu_add_rms_norm_dynamic_quant(
        x1, x2, gamma, epsilon=EPSILON, output_mask=[False, True], y_dtype=torch.quint4x2
    )
    assert y1.shape == scale1.shape == ()
    assert (y2.dtype, y2.shape) == (torch.int32, (3, 3))
    codes = (y2.cpu()[..., None] << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(1)
    y = reference(wide(x1) + wide(x2), wide(gamma))[0]
    scale = y.abs().amax(-1) / 7
    torch.testing.assert_close(wide(scale2), scale, rtol=1e-6, atol=0)
    assert_codes(codes, (y / scale[:, None]).nan_to_num(), -8, 7)


def test_strided_inputs_give_the_same_contiguous_results():
    x1, x2, gamma = randn(40, 6).t(), randn(6, 80)[:, ::2], randn(1).expand(40)
    dense = [tensor.contiguous() for tensor in (x1, x2, gamma)]
    for operator in (torch_npu.npu_add_rms_norm, torch_npu.npu_add_rms_norm_dynamic_quant):
        for actual, expected in zip(operator(x1, x2, gamma), operator(*dense), strict=True):
            assert actual.is_contiguous()
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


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


def refusals():
    x, gamma, scales = randn(2, 8), randn(8), torch.ones(8).npu()
    norm, add = torch_npu.npu_rms_norm, torch_npu.npu_add_rms_norm
    static, dynamic = torch_npu.npu_add_rms_norm_quant, torch_npu.npu_add_rms_norm_dynamic_quant
    return {
        "gamma": lambda: norm(x, None),
        "Expected NPU tensor": lambda: norm(x.cpu(), gamma.cpu()),
        "same device": lambda: norm(x, gamma.cpu()),
        "must be float16, but got bfloat16": lambda: norm(x, gamma.bfloat16()),
        r"gamma must have shape \[8\], but got \[7\]": lambda: norm(x, gamma[:7]),
        "should not be bigger": lambda: norm(gamma, x),
        "rstd must have shape": lambda: torch_npu.npu_rms_norm_backward(x, x, gamma, scales),
        "x1 and x2 must be the same": lambda: add(x, x[:1], gamma),
        "gamma, like x1, must be float16": lambda: add(x, x, scales),
        "must not be empty": lambda: add(x[:0], x[:0], gamma),
        "x1 must be float16 or bfloat16": lambda: torch_npu.npu_add_rms_norm_cast(*[scales] * 3),
        "axis only support -1": lambda: static(x, x, gamma, scales, None, axis=0),
        "scales1, beside float16, must be float32": lambda: static(x, x, gamma, gamma, None),
        "zero_points1, beside float16, must be int32": lambda: static(x, x, gamma, scales, scales),
        "needs scales2": lambda: static(x, x, gamma, scales, None, zero_points2=scales.int()),
        "needs an Ascend 950": lambda: static(x, x, gamma, scales, None, dst_type=291),
        "2~8D": lambda: dynamic(gamma, gamma, gamma),
        "at least one of y1 and y2": lambda: dynamic(x, x, gamma, output_mask=[False, False]),
        r"smooth_scale2 needs output_mask\[1\]": lambda: dynamic(x, x, gamma, smooth_scale2=gamma),
        "divisible by 8": lambda: dynamic(x[:, :4], x[:, :4], gamma[:4], y_dtype=torch.quint4x2),
    }


def test_refusals():
    for message, call in refusals().items():
        with pytest.raises(RuntimeError, match=message):
            call()


def added_norm(*more, **kwargs):
    return samples.call(samples.half(3, 32), samples.half(3, 32), samples.half(32), *more, **kwargs)


SAMPLES = {
    "npu.npu_rms_norm": lambda: samples.call(
        samples.trained(samples.half(3, 32)), samples.trained(samples.half(32))
    ),
    "npu.npu_rms_norm_backward": lambda: added_norm(samples.single(3, 1)),
    "npu.npu_add_rms_norm": added_norm,
    "npu.npu_add_rms_norm_cast": added_norm,
    "npu.npu_add_rms_norm_quant": lambda: added_norm(samples.single(32), None),
    "npu.npu_add_rms_norm_dynamic_quant": added_norm,
}
