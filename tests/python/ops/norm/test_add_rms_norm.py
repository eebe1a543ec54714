import pytest
import samples
import torch
import torch_npu
from low_precision import BF16, INT4, NEEDS_950, call, ones
from norm_reference import (
    EPSILON,
    FLOATS,
    HALVES,
    SHAPES,
    assert_all_round,
    assert_rounded,
    randn,
    randoms,
    rms_norm,
    wide,
)
from refusals import assert_refuses, refusals
from samples import arguments_of, half, single


def assert_codes(actual, exact, lowest=-128, highest=127):
    """Only a value within float32's error of a tie may round the other way."""
    assert (wide(actual) - exact.clamp(lowest, highest)).abs().max() <= 0.5001


@pytest.mark.parametrize("dtype", FLOATS)
def test_add_rms_norm_and_cast(tier, dtype):
    for shape, dims in SHAPES:
        x1, x2, gamma = (randn(s, dtype=dtype) for s in (shape, shape, shape[-dims:]))
        total = (wide(x1) + wide(x2)).to(dtype)
        expected, expected_rstd = rms_norm(total.double(), wide(gamma))
        results = [torch_npu.npu_add_rms_norm(x1, x2, gamma, EPSILON)]
        if dtype in HALVES:
            as_float, *usual = torch_npu.npu_add_rms_norm_cast(x1, x2, gamma, EPSILON)
            assert_rounded(as_float, expected, torch.float32)
            results.append(usual)
        for y, rstd, x in results:
            assert_rounded(y, expected, dtype)
            assert_rounded(rstd, expected_rstd, torch.float32)
            assert torch.equal(x.cpu(), total)


def test_add_rms_norm_v2_writes_the_result_and_the_sum():
    x1, x2, gamma = randoms(BF16, (5, 77), (5, 77), 77)
    y, rstd = rms_norm(x1 + x2, gamma, 1e-6)
    expected = rstd, y, x1.double() + x2
    assert_all_round(call(torch_npu.npu_add_rms_norm_v2_functional, x1, x2, gamma), expected)
    first, second = x1.npu(), x2.npu()
    rstd = torch_npu.npu_add_rms_norm_v2(first, second, gamma.npu())
    assert_all_round((rstd, first, second), expected)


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
        y = rms_norm(wide(x1) + wide(x2), wide(gamma))[0] + wide(beta)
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
    expected = rms_norm(wide(x1) + wide(x2), wide(gamma))[0] * 4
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
        y = rms_norm(wide(x1) + wide(x2), wide(gamma))[0] + wide(beta)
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
    y = rms_norm(wide(x1) + wide(x2), wide(gamma))[0]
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


PLAIN, STATIC, DYNAMIC = (f"npu_add_rms_norm{end}" for end in ("", "_quant", "_dynamic_quant"))


def operands(*shape):
    return {"x1": half(*shape), "x2": half(*shape), "gamma": half(shape[-1])}


@refusals(("name", "changes", "message"), [
    (PLAIN, lambda: {"x2": half(1, 32)}, "x1 and x2 must be the same"),
    (PLAIN, lambda: {"gamma": ones(32)}, "gamma must be float16"),
    (PLAIN, lambda: operands(0, 32), "must not be empty"),
    ("npu_add_rms_norm_cast", lambda: {"x1": ones(3, 32)}, "x1 must be float16 or bfloat16"),
    ("npu_add_rms_norm_v2", lambda: {"x2": ones(3, 32)}, "x2 must be float16"),
    (STATIC, lambda: {"axis": 0}, "axis only support -1"),
    (STATIC, lambda: {"scales1": half(32)}, "scales1 must be float32"),
    (STATIC, lambda: {"zero_points1": ones(32)}, "zero_points1 must be int32"),
    (STATIC, lambda: {"zero_points2": ones(32).int()}, "needs scales2"),
    (STATIC, lambda: {"dst_type": 291}, NEEDS_950),
    (DYNAMIC, lambda: operands(32), "2~8D"),
    (DYNAMIC, lambda: {"output_mask": [False, False]}, "at least one of y1 and y2"),
    (DYNAMIC, lambda: {"smooth_scale2": half(32)}, "smooth_scale2 needs output_mask[1]"),
    (DYNAMIC, lambda: operands(3, 4) | {"y_dtype": INT4}, "divisible by 8"),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


def added_norm(*more):
    return samples.call(half(3, 32), half(3, 32), half(32), *more)


SAMPLES = {
    "npu.npu_add_rms_norm": added_norm,
    "npu.npu_add_rms_norm_cast": added_norm,
    "npu.npu_add_rms_norm_v2": added_norm,
    "npu.npu_add_rms_norm_v2_functional": added_norm,
    "npu.npu_add_rms_norm_quant": lambda: added_norm(single(32), None),
    "npu.npu_add_rms_norm_dynamic_quant": added_norm,
}
