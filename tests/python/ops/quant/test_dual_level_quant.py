import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_encodes, assert_microscales, assert_rounds, every_float
from low_precision import (
    E2M1,
    E4M3,
    FP32,
    HIF8,
    INT4,
    INT8,
    NEEDS_950,
    NZ,
    assert_refuses,
    assert_same,
    block_magnitudes,
    call,
    decoded,
    ones,
    per_element,
    powers_of_two,
    wide_ranging,
)
from samples import half, int32, on_950, single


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


def kronecker_inputs():
    """Small integers, whose products are exact in float16."""
    x, left, right = (
        torch.randint(-3, 4, shape).half() for shape in [(4, 5, 16), (5, 5), (16, 16)]
    )
    return (x, left, right), x.double().flatten(1) @ torch.kron(left.T.contiguous(), right).double()


@pytest.mark.parametrize("clip", [None, 0.75])
def test_kronecker_quant(tier, clip):
    inputs, exact = kronecker_inputs()
    codes, scale = call(torch_npu.npu_kronecker_quant, *inputs, clip)
    steps = exact.abs().amax(1) / (7 * (clip or 1))
    assert_rounds(scale, steps)
    assert_encodes(codes, (exact / steps[:, None]).view(4, 5, 16), INT4)


def test_kronecker_quant_to_float4(ascend950):
    inputs, exact = kronecker_inputs()
    assert_microscales(*call(torch_npu.npu_kronecker_quant, *inputs, dst_dtype=E2M1), exact, E2M1)


def test_dual_level_quant_and_matmul(ascend950):
    operands = wide_ranging(5, 600), wide_ranging(7, 600)
    operands[0][1, :512] = 0
    parts, values = [], []
    for x in operands:
        codes, outer, inner = call(torch_npu.npu_dynamic_dual_level_mx_quant, x)
        assert_rounds(outer, block_magnitudes(x.double(), (1, 512)) / 6)
        spread = per_element(outer, x.shape, (1, 512))
        assert_microscales(codes, inner, (x / spread).nan_to_num().to(x.dtype).double(), E2M1)
        small = per_element(powers_of_two(inner.flatten(1)), x.shape, (1, 32))
        values.append(decoded(codes, E2M1) * small * spread)
        parts.append([t.npu() for t in (codes, outer, inner)])
    (x1, outer1, inner1), (x2, outer2, inner2) = parts
    x2, bias = torch_npu.npu_format_cast(x2, NZ), torch.randn(7)
    y = torch_npu.npu_dual_level_quant_matmul(
        x1, x2, outer1, outer2.T, inner1, inner2, bias=bias.npu()
    )
    bound = (values[0].abs() @ values[1].abs().T).max().item() * 1e-6
    assert_rounds(y, values[0] @ values[1].T + bias, atol=bound)


def test_bad_input():
    grouped = {"x": ones(4, 8), "scale": ones(2, 8), "group_index": int32(1, 4)}
    assert_refuses("npu_group_quant", grouped | {"group_index": int32(1, 3)}, "cover all 4 rows")
    assert_refuses("npu_group_quant", grouped | {"group_index": int32(1, 5)}, "from 0 to 4")
    assert_refuses("npu_group_quant", grouped | {"dst_dtype": FP32}, "must be int8 or int4")
    rotated = {"x": half(1, 2, 8), "kronecker_p1": half(2, 2), "kronecker_p2": half(8, 8)}
    assert_refuses("npu_kronecker_quant", rotated | {"clip_ratio": 0.0}, "must be above 0")
    assert_refuses("npu_kronecker_quant", rotated | {"kronecker_p1": half(8, 8)}, "must have shape")
    assert_refuses("npu_quant_max", {"x": ones(2), "scale": ones(1)}, NEEDS_950)


def dual_level_sample():
    codes, outer, inner = torch_npu.npu_dynamic_dual_level_mx_quant(half(3, 64))
    weight = torch_npu.npu_format_cast(codes, NZ)
    return samples.call(codes, weight, outer, outer.T.clone(), inner, inner.clone())


SAMPLES = {
    "npu.npu_group_quant": lambda: samples.call(half(3, 8), single(2, 8), int32(1, 3)),
    "npu.npu_quant_max": on_950(
        lambda: samples.call(
            half(3, 8), single(2), round_mode="round", dst_dtype=HIF8, group_list=int32(1, 3).long()
        )
    ),
    "npu.npu_kronecker_quant": lambda: samples.call(half(3, 2, 8), half(2, 2), half(8, 8)),
    "npu.npu_dynamic_dual_level_mx_quant": on_950(lambda: samples.call(half(3, 40))),
    "npu.npu_dual_level_quant_matmul": samples.hiding(
        "the format of x2", on_950(dual_level_sample)
    ),
}
