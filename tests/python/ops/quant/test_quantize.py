import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_encodes, every_float
from low_precision import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    HIF8,
    INT4,
    INT8,
    INT32,
    NEEDS_950,
    NZ,
    UINT8,
    VALUES,
    assert_same,
    call,
    decoded,
    ones,
    pack_int4,
    rounded,
)
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, half, int32, on_950, single
from torch_npu import npu_anti_quant, npu_quantize

INTEGERS = {
    torch.qint8: INT8,
    torch.quint8: UINT8,
    torch.qint32: INT32,
    INT8: INT8,
    UINT8: UINT8,
    INT32: INT32,
}


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("input_dtype", [FP32, FP16, BF16])
def test_dividing_along_each_axis(tier, dtype, input_dtype):
    limits = torch.iinfo(INTEGERS[dtype])
    for shape in (37,), (3, 4133), (5, 7, 19):
        x = (torch.randn(shape) * 40).to(input_dtype)
        for axis, length in enumerate(shape):
            scales, zeros = torch.randn(length), torch.randint(-9, 9, (length,), dtype=INT8)
            y = call(npu_quantize, x, scales, zeros, dtype, axis - len(shape) * (axis % 2))
            exact = (x.float().movedim(axis, -1) / scales + zeros).movedim(-1, axis)
            assert y.dtype == INTEGERS[dtype]
            assert_same(y, exact.double().round().clamp(limits.min, limits.max))


def test_division_is_not_by_a_reciprocal_and_ties_go_to_even(tier):
    scale = torch.tensor([41.0])
    x = (torch.arange(-100, 100) + 0.5) * scale
    expected = (x / scale).round()
    assert (expected % 2 == 0).all() and not torch.equal((x * (1 / scale)).round(), expected)
    assert_same(call(npu_quantize, x, scale, None, INT8), expected)


@pytest.mark.parametrize("dtype", [INT8, UINT8, INT32])
def test_nan_is_zero_and_the_rest_saturates(tier, dtype):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 2.0**31, -1e30, 1e-45])
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    assert call(npu_quantize, x, torch.ones(1), None, dtype).tolist() == [
        0,
        high,
        low,
        high,
        low,
        0,
    ]


@pytest.mark.parametrize("dtype", [INT8, INT4, E4M3, E5M2, HIF8])
@pytest.mark.parametrize("input_dtype", [FP32, FP16, BF16])
def test_multiplying(tier, ascend950, dtype, input_dtype):
    x = (torch.randn(3, 5, 4120) * 5).to(input_dtype)
    for shape, axis in [((4120,), 1), ((1, 1, 4120), -1), ((1, 5, 1), -2), ((1,), 0)]:
        scales, zeros = torch.randn(2, *shape).to(input_dtype)
        y = call(npu_quantize, x, scales, zeros, dtype, axis, False)
        assert_same(decoded(y, dtype), rounded(x.float() * scales + zeros, dtype))


def test_int32_means_int4_when_multiplying():
    x = torch.tensor([[1.0, 2, 3, 4, 5, 6, 99, -99]])
    for dtype in INT4, INT32, torch_npu.int4:
        y = call(npu_quantize, x, torch.ones(1), None, dtype, -1, False)
        assert y.dtype == INT32 and y.view(torch.uint32).tolist() == [[0x87654321]]


def test_an_nz_input_gives_an_nz_output():
    x = torch.randn(2, 256, 16) * 4
    y = npu_quantize(
        torch_npu.npu_format_cast(x.npu(), NZ), ones(1, dtype=FP16), None, INT4, -1, False
    )
    assert torch_npu.get_npu_format(y) == NZ
    assert_same(decoded(y, INT4), rounded(x, INT4))


def test_strided_and_empty_tensors():
    x, scales = torch.randn(40, 30).npu().T[::2] * 1, torch.rand(80).npu()[::2] / 9
    view = torch.stack([x, x], -1)[..., 0]
    assert_same(npu_quantize(view, scales, None, INT8), rounded(x / scales, INT8))
    assert npu_quantize(ones(0, 5), ones(5), None, INT8).shape == (0, 5)
    assert npu_quantize(ones(3, 0), ones(0), None, INT4, -1, False).shape == (3, 0)
    assert npu_anti_quant(ones(0, 2, dtype=INT32), ones(16)).shape == (0, 16)


@refusals(("changes", "message"), [
    (lambda: {"dtype": INT4}, "Param (dtype) must be Int8, UInt8, Int32, HiFloat8"),
    (lambda: {"dtype": 999}, "when div_mode is True, but got 999"),
    (lambda: {"dtype": UINT8, "div_mode": False}, "or hifloat8, but got uint8"),
    (lambda: {"dtype": E4M3}, "float8_e4m3fn " + NEEDS_950),
    (lambda: {"dtype": HIF8, "div_mode": False}, "hifloat8 " + NEEDS_950),
    (lambda: {"dtype": INT4, "div_mode": False}, "Input shape last dim must be divded by 8"),
    (lambda: {"self": ones(4, 12, dtype=INT8)}, "self must be float32, float16 or bfloat16"),
    (lambda: {"self": torch.ones(4, 12)}, "self is on cpu"),
    (lambda: {"scales": torch.ones(12)}, "scales is on cpu"),
    (lambda: {"scales": ones(4)}, "scales must have shape [12], [1] or [1, 12], but got [4]"),
    (lambda: {"scales": ones(12, dtype=FP16)}, "must be float32 or bfloat16, but got float16"),
    (lambda: {"scales": ones(12, dtype=FP16), "div_mode": False}, "like self, must be float32"),
    (lambda: {"zero_points": ones(12)}, "zero_points must be int8, uint8, int32 or bfloat16"),
    (lambda: {"zero_points": ones(5, dtype=INT8)}, "zero_points must have shape [12]"),
    (lambda: {"zero_points": ones(1), "div_mode": False}, "like scales, must have shape [12]"),
    (lambda: {"axis": 2}, "axis must be a dimension of self"),
    (lambda: {"axis": -3, "div_mode": False}, "axis must be at least -2"),
    (lambda: {"self": torch_npu.npu_format_cast(ones(4, 12), NZ)}, OfValues("an NZ input needs")),
])  # fmt: skip
def test_quantize_refuses(changes, message):
    good = {"self": ones(4, 12), "scales": ones(12), "zero_points": None, "dtype": INT8}
    assert_refuses("npu_quantize", good | changes(), message)


@pytest.mark.parametrize("source", [INT8, INT4, E4M3, E5M2, HIF8])
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_anti_quant(tier, ascend950, source, dtype):
    width = 4104 if source == INT4 else 4101
    codes = torch.randint(256, (2, 3, width))
    x = pack_int4(codes) if source == INT4 else codes.to(UINT8)
    x = x.view(source) if source in (INT8, E4M3, E5M2) else x
    values = decoded(x, source).float()
    for length in width, 1:
        scale, offset = torch.randn(2, length).to(FP32 if source in VALUES else BF16)
        y = call(npu_anti_quant, x, scale, offset=offset, dst_dtype=dtype, src_dtype=source)
        assert y.dtype == dtype
        assert_same(y, ((values + offset) * scale).to(dtype))
        assert_same(call(npu_anti_quant, x, scale), (values * scale).half())


@refusals(("changes", "message"), [
    (lambda: {"x": ones(4, 8)}, "Input x must be int8, int32, hifloat8"),
    (lambda: {"x": ones(4, 8, dtype=UINT8)}, "hifloat8 " + NEEDS_950),
    (lambda: {"x": ones(4, 8, dtype=INT32)}, "scale must have shape [64] or [1], but got [8]"),
    (lambda: {"src_dtype": INT4}, "must match src_dtype: src_dtype must be int8, but got int4"),
    (lambda: {"dst_dtype": -10}, "Input dst_type must be valid, but got UNKNOWN_SCALAR"),
    (lambda: {"dst_dtype": FP32}, "dst_dtype must be float16 or bfloat16, but got float32"),
    (lambda: {"offset": ones(1)}, "offset must have shape [8]"),
    (lambda: {"offset": ones(8, dtype=BF16)}, "offset must be float32"),
])  # fmt: skip
def test_anti_quant_refuses(changes, message):
    good = {"x": ones(4, 8, dtype=INT8), "scale": ones(8)}
    assert_refuses("npu_anti_quant", good | changes(), message)


@every_float
@pytest.mark.parametrize("code", [INT8, INT4], ids=str)
def test_group_quant(tier, dtype, code):
    x, scale, offset = torch.randn(7, 40).to(dtype), torch.randn(3, 40) * 9, torch.tensor([1.5])
    ends = torch.tensor([2, 2, 7])
    codes = call(torch_npu.npu_group_quant, x, scale, ends, offset=offset, dst_dtype=code)
    assert_encodes(codes, x.double() * scale[[0, 0, 2, 2, 2, 2, 2]] + 1.5, code)


def test_group_quant_leaves_its_input_alone():
    x = ones(2, 8)
    torch_npu.npu_group_quant(x, ones(1, 8) * 3, int32(2), dst_dtype=torch.qint8)
    assert x.eq(1).all()


@pytest.mark.parametrize(("code", "mode"), [(E4M3, "rint"), (HIF8, "round")], ids=str)
def test_quant_max(ascend950, code, mode):
    x, scale = torch.randn(5, 3, 11).half(), torch.tensor([3.0, 1.0, 500.0])
    options = {"round_mode": mode, "dst_dtype": code}
    codes, amax = call(torch_npu.npu_quant_max, x, scale[:1], **options)
    assert_encodes(codes, x.double() * 3, code)
    assert_same(amax, x.abs().max()[None])
    ends = torch.tensor([2, 2, 5])
    codes, amax = call(torch_npu.npu_quant_max, x, scale, group_list=ends, **options)
    assert_encodes(codes, x.double() * scale[[0, 0, 2, 2, 2], None, None], code)
    assert amax.tolist() == [x[:2].abs().max(), 0, x[2:].abs().max()]


@refusals(("changes", "message"), [
    (lambda: {"group_index": int32(1, 2)}, OfValues("must cover all 3 rows")),
    (lambda: {"group_index": int32(1, 5)}, OfValues("must be from 0 to 3")),
    (lambda: {"dst_dtype": FP32}, "must be int8 or int4"),
])  # fmt: skip
def test_group_quant_refuses(changes, message):
    good = arguments_of("npu_group_quant", SAMPLES["npu.npu_group_quant"])
    assert_refuses("npu_group_quant", good | changes(), message)


def test_quant_max_needs_a_950():
    assert_refuses("npu_quant_max", {"x": ones(2), "scale": ones(1)}, NEEDS_950)


SAMPLES = {
    "npu.npu_quantize": lambda: samples.call(
        samples.half(3, 8), samples.single(8), None, torch.qint8
    ),
    "npu.npu_anti_quant": lambda: samples.call(samples.int8(3, 8), samples.single(8)),
    "npu.npu_group_quant": lambda: samples.call(half(3, 8), single(2, 8), int32(1, 3)),
    "npu.npu_quant_max": on_950(
        lambda: samples.call(
            half(3, 8), single(2), round_mode="round", dst_dtype=HIF8, group_list=int32(1, 3).long()
        )
    ),
}
