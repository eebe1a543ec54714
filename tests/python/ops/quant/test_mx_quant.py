import pytest
import samples
import torch
import torch_npu
from low_precision import (
    BF16,
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    FP16,
    FP32,
    HIF8,
    INT8,
    INT32,
    LARGEST,
    NEEDS_950,
    UINT8,
    assert_same,
    call,
    decoded,
    microscaled,
    ones,
    paired,
    per_element,
    powers_of_two,
    wide_ranging,
)
from refusals import OfValues, assert_refuses, refusals
from torch_npu import npu_anti_mx_quant, npu_dynamic_mx_quant

DTYPES = [E4M3, E5M2, E2M1, E1M2]


def check(y, scale, x, dtype, axis=-1, block=32, bound=None):
    values, codes = microscaled(x.movedim(axis, -1), dtype, (1, block), bound)
    assert y.dtype == (dtype if dtype in (E4M3, E5M2) else UINT8) and scale.dtype == UINT8
    assert torch.equal(scale, paired(codes.movedim(-1, axis), axis))
    assert_same(decoded(y, dtype), values.movedim(-1, axis))
    return (values * per_element(powers_of_two(codes), values.shape, (1, block))).movedim(-1, axis)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_axis_there_and_back(tier, ascend950, dtype):
    for shape, source in [
        ((1, 2), FP16),
        ((3, 4170), FP32),
        ((33, 70, 6), BF16),
        ((65, 530), FP16),
    ]:
        x = wide_ranging(*shape, dtype=source)
        for axis in range(-len(shape), 0):
            y, scale = call(npu_dynamic_mx_quant, x, axis=axis, dst_type=dtype)
            expected = check(y, scale, x, dtype, axis)
            back = call(npu_anti_mx_quant, y, scale, axis=axis, dst_type=source, src_type=dtype)
            assert back.dtype == source
            assert_same(back, expected.to(source))


@pytest.mark.parametrize("block", [96, 1024])
@pytest.mark.parametrize("axis", [-1, -2])
def test_longer_blocks(ascend950, block, axis):
    x = wide_ranging(4, 4500).movedim(-1, axis)
    check(*call(npu_dynamic_mx_quant, x, axis=axis, block_size=block), x, E2M1, axis, block)


@pytest.mark.parametrize(
    ("dtype", "algorithm", "bound"), [(E4M3, 1, 0), (E5M2, 1, 0), (E2M1, 2, 0), (E2M1, 2, 7)]
)
def test_scales_that_round_up(ascend950, dtype, algorithm, bound):
    x = torch.arange(0x7F81).to(torch.int16).view(BF16)[:, None].repeat(1, 2)
    options = {"dst_type": dtype, "scale_alg": algorithm, "dst_type_max": bound}
    check(*call(npu_dynamic_mx_quant, x, **options), x, dtype, bound=bound or LARGEST[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_nan_infinities_and_subnormals(tier, ascend950, dtype):
    x = torch.arange(65536).to(torch.int16).view(BF16)[:, None] * torch.tensor([1, 0.3]).to(BF16)
    y, scale = call(npu_dynamic_mx_quant, x, dst_type=dtype)
    expected = check(y, scale, x, dtype)
    assert scale[0, 0, 0] == 0 and (scale[~x[:, 0].isfinite(), 0, 0] == 255).all()
    assert_same(call(npu_anti_mx_quant, y, scale, src_type=dtype, dst_type=FP32), expected)


def test_vectors_views_and_empty_tensors(ascend950):
    x = wide_ranging(1, 80)[:, ::2]
    y, scale = npu_dynamic_mx_quant(wide_ranging(1, 80).npu()[0, ::2].copy_(x[0]))
    check(y.cpu()[None], scale.cpu()[None], x, E2M1)
    y, scale = call(npu_dynamic_mx_quant, torch.ones(0, 70, dtype=BF16), dst_type=E4M3)
    assert scale.shape == (0, 2, 2) and call(npu_anti_mx_quant, y, scale).shape == (0, 70)


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_axes_at_once(ascend950, dtype):
    x = wide_ranging(2, 70, 98)
    results = call(torch_npu.npu_dynamic_mx_quant_with_dual_axis, x, dst_type=dtype)
    check(*results[:2], x, dtype, -1)
    check(*results[2:], x, dtype, -2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_square_blocks(tier, ascend950, dtype):
    x = wide_ranging(2, 70, 530)
    y, of_rows, of_columns = call(torch_npu.npu_dynamic_block_mx_quant, x, dst_type=dtype)
    values, codes = microscaled(x, dtype, (32, 32))
    assert_same(decoded(y, dtype), values)
    assert torch.equal(of_rows, paired(codes.repeat_interleave(32, -2)[:, :70], -1))
    assert torch.equal(of_columns, paired(codes.repeat_interleave(32, -1)[..., :530], -2))


@pytest.mark.parametrize("dtype", [E5M2, E2M1])
def test_blocks_start_anew_in_each_group(tier, ascend950, dtype):
    x, ends = wide_ranging(260, 38), [1, 1, 66, 130, 260]
    index = torch.tensor(ends, dtype=INT32)
    y, scale = call(torch_npu.npu_grouped_dynamic_mx_quant, x, index, dst_type=dtype)
    expected = torch.zeros(260 // 64 + 5, 38, 2, dtype=UINT8)
    for group, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > first:
            values, codes = microscaled(x[first:end], dtype, (32, 1))
            assert_same(decoded(y[first:end], dtype), values)
            pairs = paired(codes, -2)
            expected[first // 64 + group :][: len(pairs)] = pairs
    assert torch.equal(scale, expected)


def test_symbolic_shapes(ascend950):
    def layer(x, w):
        (x1, rows), (x2, scale) = npu_dynamic_mx_quant(x), npu_dynamic_mx_quant(w, axis=0)
        types = {"x1_dtype": E2M1, "x2_dtype": E2M1, "output_dtype": FP16}
        types |= {"scale_dtype": 293, "pertoken_scale_dtype": 293}
        y = torch_npu.npu_quant_matmul(x1, x2, scale, pertoken_scale=rows, **types)
        back = npu_anti_mx_quant(x1, rows, src_type=E2M1)
        return y, *torch_npu.npu_dynamic_block_quant(back)

    compiled = torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True)
    for m, k in (5, 200), (9, 330):
        operands = torch.randn(m, k).half().npu(), torch.randn(k, 12).half().npu()
        assert all(map(torch.equal, compiled(*operands), layer(*operands)))


GOOD = {
    "npu_dynamic_mx_quant": lambda: {"input": ones(4, 6, dtype=BF16)},
    "npu_dynamic_mx_quant_with_dual_axis": lambda: {"input": ones(4, 6, dtype=BF16)},
    "npu_dynamic_block_mx_quant": lambda: {"input": ones(4, 6, dtype=BF16)},
    "npu_grouped_dynamic_mx_quant": lambda: {
        "x": ones(4, 6, dtype=BF16),
        "group_index": 4 * ones(1, dtype=INT32),
    },
    "npu_anti_mx_quant": lambda: {
        "x": ones(4, 6, dtype=E4M3),
        "mxscale": ones(4, 1, 2, dtype=UINT8),
    },
}
PLAIN, DUAL, SQUARE, GROUPED, ANTI = GOOD


@pytest.mark.parametrize("name", GOOD)
def test_other_chips_refuse(name):
    assert_refuses(name, GOOD[name](), NEEDS_950)


@refusals(("changes", "message"), [
    (lambda: (PLAIN, {"axis": 2}), "Param (axis) is out of input dimension range"),
    (lambda: (PLAIN, {"block_size": 16}), "Param (block_size) must be divisible by 32"),
    (lambda: (PLAIN, {"block_size": 0}), "greater than 0, but got 0"),
    (lambda: (PLAIN, {"input": ones(4, 5)}), "The last dim input shape must be divisible by 2"),
    (lambda: (PLAIN, {"input": ones(4, 6, dtype=INT8)}), "float16 or bfloat16, but got int8"),
    (lambda: (PLAIN, {"dst_type": HIF8}), "or float4_e1m2fn_x2, but got hifloat8"),
    (lambda: (PLAIN, {"dst_type": E4M3, "round_mode": "floor"}), "round_mode must be 'rint'"),
    (lambda: (PLAIN, {"scale_alg": 1}), "but got 1 for float4_e2m1fn_x2"),
    (lambda: (PLAIN, {"scale_alg": 2, "dst_type_max": 5.0}), "from 6 to 12, but got 5"),
    (lambda: (PLAIN, {"max_low_bound": 1.0}), "max_low_bound is not implemented"),
    (lambda: (DUAL, {"input": ones(6)}), "The input should be at least 2D"),
    (lambda: (SQUARE, {"input": ones(8)}), "at least 2D, but got shape [8]"),
    (lambda: (GROUPED, {"blocksize": 64}), "Parameter blocksize must be 32, got 64"),
    (lambda: (GROUPED, {"x": ones(1, 4, 6)}), "X dimNum should be 2, got 3"),
    (lambda: (GROUPED, {"x": ones(5, 6)}), OfValues("must cover all 5 rows, but covers 4")),
    (lambda: (ANTI, {"axis": 0}), "mxscale must have shape [1, 6, 2], but got [4, 1, 2]"),
    (lambda: (ANTI, {"src_type": E5M2}), "x dtype must be same as src_type"),
    (lambda: (ANTI, {"src_type": E2M1}), "When src_type is float4, x dtype must be uint8"),
    (lambda: (ANTI, {"dst_type": INT8}), "dst_type must be float32, float16 or bfloat16"),
])  # fmt: skip
def test_bad_input(ascend950, changes, message):
    name, changed = changes()
    assert_refuses(name, GOOD[name]() | changed, message)


SAMPLES = {
    "npu.npu_dynamic_mx_quant": samples.on_950(lambda: samples.call(samples.half(3, 96))),
    "npu.npu_dynamic_mx_quant_with_dual_axis": samples.on_950(
        lambda: samples.call(samples.half(40, 96))
    ),
    "npu.npu_dynamic_block_mx_quant": samples.on_950(lambda: samples.call(samples.half(40, 96))),
    "npu.npu_grouped_dynamic_mx_quant": samples.on_950(
        lambda: samples.call(samples.half(70, 6), samples.int32(30, 70))
    ),
    "npu.npu_anti_mx_quant": samples.on_950(
        lambda: samples.call(
            *torch_npu.npu_dynamic_mx_quant(samples.half(3, 128)),
            src_type=torch_npu.float4_e2m1fn_x2,
        )
    ),
}
