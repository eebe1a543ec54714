import pytest
import samples
import torch
from low_precision import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    HIF8,
    INT4,
    INT8,
    INT32,
    LARGEST,
    NEEDS_950,
    assert_same,
    call,
    decoded,
    ones,
    rounded,
)
from refusals import OfValues, assert_refuses, refusals
from torch_npu import npu_dynamic_quant, npu_dynamic_quant_asymmetric

AXES = {"pertoken": -1, "perchannel": -2, "pertensor": ()}


def check(x, smoothed, dtype=INT8, mode="pertoken", asymmetric=False, **options):
    """Both operators are defined in float32, so their results are compared exactly."""
    operator = npu_dynamic_quant_asymmetric if asymmetric else npu_dynamic_quant
    y, *factors = call(operator, x, dst_type=dtype, quant_mode=mode, **options)
    largest, axis = options.get("dst_type_max", LARGEST[dtype]), AXES[mode]
    if asymmetric:
        high, low = smoothed.amax(axis, keepdim=True), smoothed.amin(axis, keepdim=True)
        scale = (high - low) / (2 * largest + (dtype in (INT8, INT4)))
        expected = [scale, largest - high / scale]
        exact = smoothed / scale + expected[1]
    else:
        expected = [smoothed.abs().amax(axis, keepdim=True) / largest]
        exact = smoothed / expected[0].masked_fill(expected[0] == 0, 1)
    assert_same(decoded(y, dtype), rounded(exact, dtype))
    for factor, value in zip(factors, expected, strict=True):
        assert factor.dtype == torch.float32
        assert_same(factor, value.view(1) if mode == "pertensor" else value.squeeze(axis))
    return y, *factors


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("mode", AXES)
@pytest.mark.parametrize("dtype", [INT8, INT4, E4M3, E5M2, HIF8])
def test_every_mode(tier, ascend950, dtype, mode, asymmetric):
    for *batch, width in [(2, 2), (2, 3, 37), (70, 600), (2, 8203)]:
        shape = (*batch, -(-width // 8) * 8 if dtype == INT4 else width)
        for x in torch.randn(shape).half(), (-1 - torch.rand(shape)).bfloat16():
            check(x, x.float(), dtype, mode, asymmetric)
        smooth = torch.randn(shape[-2 if mode == "perchannel" else -1]).bfloat16()
        factors = smooth[:, None] if mode == "perchannel" else smooth
        check(x, x.float() * factors, dtype, mode, asymmetric, smooth_scales=smooth)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("mode", ["pertoken", "pertensor"])
def test_each_group_has_its_smoothing(ascend950, mode, asymmetric):
    x, smooth = torch.randn(2, 10, 45).half(), torch.randn(45, 5).half().T
    sizes = torch.tensor([0, 3, 0, 16, 1])
    smoothed = x.float() * smooth.repeat_interleave(sizes, 0).view(x.shape)
    ends = sizes.cumsum(0).int()
    check(x, smoothed, INT8, mode, asymmetric, smooth_scales=smooth, group_index=ends)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("dtype", [INT8, E4M3])
def test_zero_rows_nan_infinities_and_subnormals(tier, ascend950, dtype, asymmetric):
    x = torch.randn(7, 21).bfloat16()
    x[0], x[1], x[2] = 0, 3, x[2] * 1e-39
    x[3, 20], x[4, 0], x[5, 7] = torch.nan, -torch.inf, torch.inf
    x.view(torch.int16)[6, 3] = -1  # A NaN with its sign set.
    y, scale, *_ = check(x, x.float(), dtype, asymmetric=asymmetric)
    assert scale[0] == 0 and scale[[3, 6]].isnan().all() and scale[[4, 5]].isposinf().all()
    assert asymmetric or not y[0].view(INT8).any()
    for mode in "perchannel", "pertensor":
        check(x, x.float(), dtype, mode, asymmetric)


def test_dst_type_max_narrows_hifloat8(ascend950):
    x = torch.randn(4, 50).half()
    y, _ = check(x, x.float(), HIF8, dst_type_max=15.0)
    assert decoded(y, HIF8).abs().max() == 15


def test_defaults_views_and_empty_tensors():
    x = torch.randn(50, 9).half().npu().T
    y, scale = npu_dynamic_quant(x)
    assert y.dtype == INT8 and y.is_contiguous()
    assert_same(y, rounded(x / scale[:, None], INT8))
    assert [t.shape for t in npu_dynamic_quant(ones(0, 8, dtype=FP16))] == [(0, 8), (0,)]
    assert npu_dynamic_quant(ones(2, 0, dtype=FP16))[1].tolist() == [0, 0]
    torch.library.opcheck(torch.ops.npu.npu_dynamic_quant, (x,))


def grouped(*ends):
    index = torch.tensor(ends, dtype=INT32).npu()
    return {"group_index": index, "smooth_scales": ones(len(ends), 12, dtype=FP16)}


@refusals(("changes", "message"), [
    (lambda: {"input": ones(12, dtype=FP16)}, "Input shape dim should be greater than 1"),
    (lambda: {"input": ones(4, 12)}, "input must be float16 or bfloat16, but got float32"),
    (lambda: {"dst_type": INT4}, "Input shape last dim must be divded by 8 when int4 quantization"),
    (lambda: {"dst_type": FP16}, "dst_type must be int8, int4, float8_e4m3fn"),
    (lambda: {"dst_type": E5M2}, "float8_e5m2 " + NEEDS_950),
    (lambda: {"dst_type_max": 100.0}, "dst_type_max must be 0, or for hifloat8"),
    (lambda: {"quant_mode": "perblock"}, "'pertensor', but got 'perblock'"),
    (lambda: {"smooth_scales": ones(4, dtype=FP16)}, "smooth_scales must have shape [12]"),
    (lambda: grouped(4) | {"smooth_scales": None}, "group_index needs smooth_scales"),
    (lambda: grouped(4) | {"quant_mode": "perchannel"}, "group_index must be None"),
    (lambda: grouped(3, 2, 4), OfValues("must not decrease, but got 2 after 3 at position 1")),
    (lambda: grouped(1, 5), OfValues("group_index must be from 0 to 4, but got 5")),
    (lambda: grouped(1, 3), OfValues("group_index must cover all 4 rows, but covers 3")),
    (lambda: grouped(*[4] * 1025), "1 to 1024 groups, but got 1025"),
])  # fmt: skip
@pytest.mark.parametrize("name", ["npu_dynamic_quant", "npu_dynamic_quant_asymmetric"])
def test_bad_input(name, changes, message):
    assert_refuses(name, {"input": ones(4, 12, dtype=FP16)} | changes(), message)


@refusals(("changes", "message"), [
    (lambda: {"quant_mode": "pertensor"}, "quant_mode 'pertensor' " + NEEDS_950),
    (lambda: {"smooth_scales": ones(12, dtype=BF16)}, "smooth_scales must be float16, but got"),
])  # fmt: skip
def test_the_asymmetric_form_is_stricter(changes, message):
    arguments = {"input": ones(4, 12, dtype=FP16)} | changes()
    assert_refuses("npu_dynamic_quant_asymmetric", arguments, message)


SAMPLES = {
    "npu.npu_dynamic_quant": lambda: samples.call(samples.half(3, 8)),
    "npu.npu_dynamic_quant_asymmetric": lambda: samples.call(samples.half(3, 8)),
}
