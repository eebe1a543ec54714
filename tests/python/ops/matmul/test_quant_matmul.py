import pytest
import samples
import torch
import torch_npu
from low_precision import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    HIF8,
    INT8,
    INT32,
    NEEDS_950,
    NZ,
    UINT8,
    VALUES,
    assert_same,
    block_magnitudes,
    call,
    integers,
    ones,
    pack_int4,
    pack_nibbles,
    paired,
    per_element,
    powers_of_two,
    rounded,
    wide_ranging,
)
from refusals import assert_refuses, refusals
from torch_npu import npu_quant_matmul

SHAPES = [(1, 1, 1), (1, 259, 301), (13, 131, 47), (130, 70, 290)]
INT64 = torch.int64


def factors(*shape, size=1.0):
    return (torch.rand(shape) + 0.5) * size


def truncated(scale):
    return (scale.view(INT32) & -8192).view(FP32)


def words(scale):
    """Built by hand, without bit 46 and with the bits that the chip drops."""
    return scale.view(INT32).long() & 0xFFFFFFFF


def transposed(tensor, dims=(-2, -1)):
    """The same values, as the transposed view of a dense tensor."""
    return tensor.transpose(*dims).contiguous().transpose(*dims)


def check(out, expected, dtype, size=1):
    """Allows the output's rounding, and float32's on terms that add up to `size`."""
    assert (out.dtype, out.shape) == (dtype, expected.shape)
    allowed = torch.finfo(dtype).eps / 2 * expected.abs() + 1e-6 * size
    assert ((out.double() - expected).abs() <= allowed).all()


@pytest.mark.parametrize(
    ("scale_dtype", "bias_dtype", "per_token", "dtype"),
    [
        *[(scale, bias, False, FP16) for scale in (INT64, FP32) for bias in (None, INT32)],
        *[(FP32, bias, True, FP16) for bias in (None, INT32, FP32, FP16, BF16)],
        *[
            (scale, bias, per_token, BF16)
            for scale in (FP32, BF16)
            for bias in (None, INT32, FP32, BF16)
            for per_token in (False, True)
        ],
    ],
)
def test_int8_to_floats(tier, scale_dtype, bias_dtype, per_token, dtype):
    for m, k, n in SHAPES:
        a, b = integers(m, k), integers(k, n)
        scale = factors(1 if m == 13 else n, size=1e-4 / k**0.5)
        given = words(scale) if scale_dtype == INT64 else scale.to(scale_dtype)
        scale = given if per_token or dtype == BF16 else truncated(scale)
        rows = factors(m) if per_token else None
        bias = bias_dtype and (torch.randn(n) * (5e4 if bias_dtype == INT32 else 1)).to(bias_dtype)
        expected = (a.double() @ b.double() + (bias if bias_dtype == INT32 else 0)) * scale
        expected = expected * rows[:, None] if per_token else expected
        expected += 0 if bias_dtype in (None, INT32) else bias
        out = call(
            npu_quant_matmul, a, b, given, pertoken_scale=rows, bias=bias, output_dtype=dtype
        )
        check(out, expected, dtype, 4)


def test_a_float32_scale_keeps_19_bits_but_for_bfloat16_or_tokens():
    a, b = ones(1, 1, dtype=INT8), ones(1, 1, dtype=INT8)
    scale = torch.tensor([1 + 2**-8 + 2**-11 + 2**-12]).npu()
    assert npu_quant_matmul(a, b, scale, output_dtype=FP16) == 1 + 2**-8
    assert npu_quant_matmul(a, b, scale, output_dtype=BF16) == 1 + 2**-7
    out = npu_quant_matmul(a, b, scale, pertoken_scale=ones(1), output_dtype=FP16)
    assert out == 1 + 2**-8 + 2**-10


def test_the_default_output_is_int8_with_a_whole_offset(tier):
    a, b, bias = integers(3, 19, 6, limit=20), integers(6, 37, limit=20), integers(3, 1, 37).int()
    scale, offset = torch.randint(1, 64, (37,)) / 128 + 1e-6, torch.randn(37) * 40
    exact = (a.double() @ b.double() + bias) * truncated(scale) + offset.round()
    assert (exact.abs() > 128).any() and (exact % 1 == 0.5).any()
    packed = call(torch_npu.npu_trans_quant_param, scale, offset)
    for given, extra in [(scale, offset), (packed, offset), (packed, None), (words(scale), offset)]:
        out = call(npu_quant_matmul, a, b, given, offset=extra, bias=bias)
        assert out.dtype == INT8
        assert_same(out, rounded(exact, INT8))


@pytest.mark.parametrize(("value", "total"), [(127, 1032256), (-128, 1048576)])
@pytest.mark.parametrize("m", [1, 40])
def test_int32_is_the_exact_sum(tier, m, value, total):
    """pytorch 136746: sums of pairs must not saturate at 16 bits."""
    a, b = (torch.full(shape, value, dtype=INT8) for shape in [(m, 64), (64, 33)])
    assert (call(npu_quant_matmul, a, b, factors(1), output_dtype=INT32) == total).all()
    bias = integers(33).int()
    out = call(npu_quant_matmul, a, b, factors(33).bfloat16(), bias=bias, output_dtype=INT32)
    assert torch.equal(out, (total + bias).expand(m, 33))


def test_the_limit_is_on_either_last_dimension():
    """vllm-ascend 9780."""
    x1, scale = ones(1, 32, dtype=INT8), ones(1)
    for name, k, n in [("x2", 32, 65536), ("x1", 65536, 1)]:
        arguments = {"x1": ones(1, k, dtype=INT8), "x2": ones(k, n, dtype=INT8), "scale": scale}
        message = f"the last dimension of {name} must be at most 65535"
        assert_refuses("npu_quant_matmul", arguments, message)
    assert (npu_quant_matmul(x1, ones(32, 65535, dtype=INT8), scale) == 32).all()
    assert (npu_quant_matmul(x1, ones(65536, 32, dtype=INT8).T, scale) == 32).all()


def test_batches_views_and_nz_weights():
    a, b, scale = integers(3, 5, 40), integers(40, 24), factors(24, size=1e-5)
    rows, bias = factors(5), torch.randn(3, 1, 24)
    expected = a.double() @ b.double() * scale * rows[:, None] + bias
    strided = torch.stack([a, a], -1).npu()[..., 0], torch.stack([scale, scale], -1).npu()[..., 0]
    for x2 in (
        transposed(b).npu(),
        b.expand(3, 40, 24).npu(),
        torch_npu.npu_format_cast(b.npu(), NZ),
    ):
        options = {"pertoken_scale": rows.npu(), "bias": bias.npu(), "output_dtype": FP16}
        check(npu_quant_matmul(strided[0], x2, strided[1], **options).cpu(), expected, FP16, 4)
    torch.library.opcheck(torch.ops.npu.npu_quant_matmul, (strided[0], x2, strided[1]))


@pytest.mark.parametrize("along_k", [False, True])
def test_a4w4(tier, along_k):
    for m, k, n in [(1, 8, 8), (1, 264, 312), (50, 136, 56)]:
        a, b, scale = integers(m, k, limit=8), integers(k, n, limit=8), factors(n, size=0.01)
        x1, x2 = pack_int4(a), pack_int4(b.T).T if along_k else pack_int4(b)
        sums, rows, bias = a.double() @ b.double(), factors(m), integers(n).int()
        out = call(npu_quant_matmul, x1, x2, words(scale)[None], bias=bias, output_dtype=FP16)
        check(out, (sums + bias) * truncated(scale), FP16)
        out = call(npu_quant_matmul, x1, x2, scale, pertoken_scale=rows, output_dtype=BF16)
        check(out, sums * scale * rows[:, None], BF16)


GROUPED = [(1, 512, 2120, 256), (3, 200, 40, 64), (131, 768, 264, 256)]


@pytest.mark.parametrize("along_k", [False, True])
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a4w4_by_group(tier, along_k, dtype):
    for m, k, n, group in GROUPED:
        a, b, rows = integers(m, k, limit=8), integers(k, n, limit=8), factors(m, 1)
        scale = factors(-(-k // group), n, size=0.01)
        zeros = (torch.randn(scale.shape) * 3).half()
        weight = (b.double() - per_element(zeros, b.shape, (group, 1))) * per_element(
            scale, b.shape, (group, 1)
        )
        right = (pack_int4(b.T).T, transposed(scale)) if along_k else (pack_int4(b), scale)
        options = {"offset": zeros, "pertoken_scale": rows, "group_sizes": [1, 1, group]}
        out = call(npu_quant_matmul, pack_int4(a), *right, output_dtype=dtype, **options)
        check(out, a.double() @ weight * rows, dtype, a.double().abs() @ weight.abs())


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a8w4_subtracts_8(tier, dtype):
    for m, k, n, group in GROUPED:
        a, b, rows, offset = integers(m, k), integers(k, n, limit=8), factors(m, 1), torch.randn(n)
        scale = factors(-(-k // group), n, size=1e-3)
        weight = b.double() * per_element(truncated(scale), b.shape, (group, 1))
        sums, size = (a.double() - 8) @ weight, (a.double().abs() + 8) @ weight.abs()
        operands = a, pack_int4(b), words(scale)
        options = {"output_dtype": dtype, "group_sizes": None if group == 256 else [0, 0, group]}
        out = call(npu_quant_matmul, *operands, offset=offset, pertoken_scale=rows, **options)
        check(out, (sums + offset) * rows, dtype, size)
        check(call(npu_quant_matmul, *operands, **options), sums, dtype, size)


def operand(dtype, *shape, flipped=False):
    """Random finite codes as a tensor for the operator, and their values."""
    if dtype == INT8:
        values = integers(*shape)
        return transposed(values) if flipped else values, values.double()
    usable = (VALUES[dtype].abs() <= 512).nonzero()[:, 0]
    codes = usable[torch.randint(len(usable), shape)]
    stored = codes.mT if flipped else codes
    stored = pack_nibbles(stored) if dtype == E2M1 else stored.to(UINT8).contiguous()
    stored = stored.view(dtype) if dtype in (E4M3, E5M2) else stored
    return stored.mT if flipped else stored, VALUES[dtype][codes]


def type_names(left, right):
    return {name: t for name, t in [("x1_dtype", left), ("x2_dtype", right)] if t in (HIF8, E2M1)}


FLIPS = [(False, False), (False, True), (True, False), (True, True)]


@pytest.mark.parametrize(("left", "right"), [(E4M3, E4M3), (E5M2, E4M3), (HIF8, HIF8)])
def test_float8_by_channel(tier, ascend950, left, right):
    for (m, k, n), flips in zip([*SHAPES, (2100, 3, 5)], FLIPS + FLIPS, strict=False):
        x1, a = operand(left, 2, m, k, flipped=flips[0])
        x2, b = operand(right, k, n, flipped=flips[1])
        scale, bias, size = factors(n, size=1e-3), torch.randn(2, 1, n), a.abs() @ b.abs() * 1e-3
        options = type_names(left, right)
        out = call(npu_quant_matmul, x1, x2, scale, output_dtype=BF16, **options)
        check(out, a @ b * truncated(scale), BF16, size)
        for rows in factors(m), factors(1):
            options |= {"pertoken_scale": rows, "bias": bias, "output_dtype": FP32}
            out = call(npu_quant_matmul, x1, x2, scale, **options)
            check(out, a @ b * scale * rows[:, None] + bias, FP32, size + 1)


@pytest.mark.parametrize("dtype", [INT8, E4M3, HIF8])
@pytest.mark.parametrize(("height", "flips"), list(zip([1, 1, 128, 128], FLIPS, strict=True)))
def test_scales_for_blocks(tier, ascend950, dtype, height, flips):
    m, k, n = 131, 300, 270
    x1, a = operand(dtype, 2, m, k, flipped=flips[0])
    x2, b = operand(dtype, k, n, flipped=flips[1])
    rows, scale, bias = factors(2, -(-m // height), 3), factors(3, 3, size=1e-3), torch.randn(n)
    a = a * per_element(rows, a.shape, (height, 128))
    b = b * per_element(scale, b.shape, (128, 128))
    rows, scale = (transposed(s) if f else s for s, f in zip([rows, scale], flips, strict=True))
    options = type_names(dtype, dtype) | {
        "pertoken_scale": rows,
        "bias": bias,
        "output_dtype": FP32,
    }
    for sizes in None, [height, 128, 128]:
        out = call(npu_quant_matmul, x1, x2, scale, group_sizes=sizes, **options)
        check(out, a @ b + bias, FP32, a.abs() @ b.abs())


def mx_operand(dtype, shape, axis, flipped):
    x, values = operand(dtype, *shape, flipped=flipped)
    block = (1, 32) if axis == -1 else (32, 1)
    codes = torch.randint(118, 130, block_magnitudes(values, block).shape, dtype=UINT8)
    scale = transposed(paired(codes, axis), (-3, -2)) if flipped else paired(codes, axis)
    return x, scale, values * per_element(powers_of_two(codes), shape, block)


MX = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "output_dtype": FP32}


@pytest.mark.parametrize(("left", "right"), [(E4M3, E5M2), (E2M1, E2M1), (E4M3, E2M1)])
@pytest.mark.parametrize("flips", FLIPS)
def test_mx(tier, ascend950, left, right, flips):
    for shapes in [[(6, 150), (150, 294)], [(2, 1, 34, 200), (3, 200, 10)]]:
        x1, rows, a = mx_operand(left, shapes[0], -1, flips[0])
        x2, scale, b = mx_operand(right, shapes[1], -2, flips[1])
        options = MX | type_names(left, right) | {"pertoken_scale": rows, "group_sizes": [1, 1, 32]}
        check(call(npu_quant_matmul, x1, x2, scale, **options), a @ b, FP32, a.abs() @ b.abs())


@pytest.mark.parametrize("dtype", [E4M3, E2M1])
@pytest.mark.parametrize("flipped", [False, True])
def test_mx_on_each_side_of_every_change_of_kernel(tier, ascend950, dtype, flipped):
    x2, scale, b = mx_operand(dtype, (598, 102), -2, flipped)
    for m in 1, 2, 3, 4, 5, 32, 97, 193:
        x1, rows, a = mx_operand(dtype, (m, 598), -1, False)
        options = MX | type_names(dtype, dtype) | {"pertoken_scale": rows}
        check(call(npu_quant_matmul, x1, x2, scale, **options), a @ b, FP32, a.abs() @ b.abs())


@pytest.mark.parametrize("dtype", [E4M3, E2M1])
def test_mx_takes_what_the_quantiser_gives_and_spreads_nan_by_row(ascend950, dtype):
    x, w = wide_ranging(5, 200), wide_ranging(40, 200)
    x[2, 70] = torch.inf
    (x1, rows), (x2, scale) = (
        call(torch_npu.npu_dynamic_mx_quant, t, dst_type=dtype) for t in (x, w)
    )
    a, b = (
        call(torch_npu.npu_anti_mx_quant, *parts, src_type=dtype).double()
        for parts in [(x1, rows), (x2, scale)]
    )
    options = MX | type_names(dtype, dtype) | {"pertoken_scale": rows}
    out = call(npu_quant_matmul, x1, x2.T, scale.transpose(0, 1), **options)
    kept = [0, 1, 3, 4]
    assert out[2].isnan().all()
    check(out[kept], a[kept] @ b.T, FP32, a[kept].abs() @ b.abs().T)


def test_float8_by_float4_in_float32_words(tier, ascend950):
    (x1, a), (_, b) = operand(E4M3, 7, 96), operand(E2M1, 96, 40)
    x2 = call(torch_npu.npu_convert_weight_to_int4pack, b.float())
    scale, y_scale = factors(3, 40).bfloat16(), factors(1, 40, size=0.01)
    b = b * per_element(scale, b.shape, (32, 1)) * truncated(y_scale)
    out = call(npu_quant_matmul, x1, x2, scale, y_scale=words(y_scale), output_dtype=BF16)
    check(out, a @ b, BF16, a.abs() @ b.abs())


def test_threads_change_no_bit(ascend950):
    x1, rows, _ = mx_operand(E4M3, (9, 700), -1, False)
    x2, scale, _ = mx_operand(E4M3, (700, 600), -2, True)
    a8w4 = integers(9, 512), pack_int4(integers(512, 1400)), words(factors(2, 1400, size=1e-3))
    threads, results = torch.get_num_threads(), []
    for count in 1, 5, threads:
        torch.set_num_threads(count)
        mx = call(npu_quant_matmul, x1, x2, scale, pertoken_scale=rows, **MX)
        results.append(torch.cat([mx, call(npu_quant_matmul, *a8w4, output_dtype=FP16)], 1))
    assert all(torch.equal(result, results[0]) for result in results)


def a4w4(**changes):
    operands = {"x1": ones(4, 2, dtype=INT32), "x2": ones(16, 1, dtype=INT32)}
    return operands | {"output_dtype": FP16} | changes


def a8w4(**changes):
    return a4w4(x1=ones(4, 16, dtype=INT8), scale=ones(1, 8, dtype=INT64)) | changes


def float8(**changes):
    operands = {"x1": ones(4, 256, dtype=E4M3), "x2": ones(256, 8, dtype=E4M3)}
    return operands | {"output_dtype": FP16} | changes


def mx(**changes):
    scales = {"scale": ones(4, 8, 2, dtype=UINT8), "pertoken_scale": ones(4, 4, 2, dtype=UINT8)}
    return float8(**MX | scales | changes)


def refuses(changes, message):
    good = {"x1": ones(4, 16, dtype=INT8), "x2": ones(16, 8, dtype=INT8), "scale": ones(8)}
    assert_refuses("npu_quant_matmul", good | changes(), message)


@refusals(("changes", "message"), [
    (lambda: {"x1": ones(4, 16, dtype=FP16)}, "x1 must be int8, int32, float8_e4m3fn"),
    (lambda: {"x1": ones(4, 2, dtype=INT32)}, "must share a type, or be int8 by int4"),
    (lambda: {"x1": ones(16, dtype=INT8)}, "x1 must have 2 to 6 dimensions"),
    (lambda: {"x1": ones(0, 16, dtype=INT8)}, "x1 must not be empty"),
    (lambda: {"x1": ones(4, 15, dtype=INT8)}, "the same k, but got shapes [4, 15] and [16, 8]"),
    (lambda: {"x1": ones(2, 4, 16, dtype=INT8), "x2": ones(3, 16, 8, dtype=INT8)}, "for broadcast"),
    (lambda: {"scale": torch.ones(8)}, "scale is on cpu"),
    (lambda: {"scale": ones(7)}, "scale must have shape [8] or [1], but got [7]"),
    (lambda: {"scale": ones(8, dtype=BF16)}, "scale must be float32 or int64, but got bfloat16"),
    (lambda: {"scale": ones(8, dtype=INT64), "output_dtype": BF16}, "bfloat16 output " + NEEDS_950),
    (lambda: {"scale": ones(1, 1), "pertoken_scale": ones(4, 1)}, "each block, " + NEEDS_950),
    (lambda: {"output_dtype": FP32}, "output_dtype must be int8, float16, bfloat16 or int32"),
    (lambda: {"pertoken_scale": ones(4)}, "with pertoken_scale, output_dtype must be float16"),
    (lambda: {"pertoken_scale": ones(1), "output_dtype": FP16}, "must have shape [4], but got [1]"),
    (lambda: {"offset": ones(8), "output_dtype": FP16}, "offset must be None unless"),
    (lambda: {"offset": ones(3)}, "offset must have shape [8] or [1]"),
    (lambda: {"bias": ones(8), "output_dtype": FP16}, "bias must be int32, but got float32"),
    (lambda: {"bias": ones(1, 1, 8, dtype=INT32)}, "bias must have shape [8]"),
    (lambda: {"y_scale": ones(8, dtype=INT64)}, "y_scale must be None"),
    (lambda: {"group_sizes": [0, 0]}, "group_sizes only support input with three elements"),
    (lambda: {"group_sizes": [0, 0, -1]}, "group param value must conform to range [0, 65535]"),
    (lambda: {"group_sizes": [0, 0, 32]}, "for a scale of one dimension, but got [0, 0, 32]"),
    (lambda: {"x2_dtype": torch_npu.int4}, "x2_dtype int4 is not implemented"),
    (lambda: a4w4(output_dtype=BF16), "for int4 without pertoken_scale, output_dtype must be"),
    (lambda: a4w4(x2=ones(2, 8, dtype=INT32)), "which hold k = 16 and 2"),
    (lambda: a4w4(scale=ones(1, 8), pertoken_scale=ones(4)), "offset is needed for A4W4"),
    (lambda: a8w4(scale=ones(1, 8)), "for A8W4, scale must be int64"),
    (lambda: a8w4(group_sizes=[0, 0, 8]), "scale must have shape [2, 8], but got [1, 8]"),
    (lambda: a8w4(bias=ones(8, dtype=INT32)), "bias is not implemented for A8W4"),
    (float8, "x1 of float8_e4m3fn " + NEEDS_950),
    (lambda: {"x1_dtype": HIF8, "x2_dtype": HIF8}, "hifloat8 " + NEEDS_950),
])  # fmt: skip
def test_bad_input(changes, message):
    refuses(changes, message)


@refusals(("changes", "message"), [
    (lambda: float8(output_dtype=None), "must be float16, bfloat16 or float32, but got int8"),
    (lambda: float8(x1=ones(4, 256, dtype=UINT8)), "x1_dtype must say what it holds"),
    (lambda: float8(x2_dtype=HIF8), "but got float8_e4m3fn and hifloat8"),
    (lambda: float8(offset=ones(8)), "offset must be None for small floats"),
    (lambda: float8(bias=ones(8, dtype=INT32)), "must be float32, but got int32"),
    (lambda: float8(scale=ones(2, 1)), "pertoken_scale is needed with a scale for each block"),
    (lambda: float8(scale=ones(3, 1), pertoken_scale=ones(4, 2)), "must have shape [2, 1]"),
    (lambda: float8(scale=ones(8, 2).T, pertoken_scale=ones(4, 2)),
     "Input x2 tensor and scale tensor's transpose are not same, please check input"),
    (lambda: mx(pertoken_scale=ones(4, 4, 2, dtype=UINT8).transpose(0, 1)),
     "Input x1 tensor and pertoken_scale tensor's transpose are not same"),
    (lambda: mx(scale=ones(8, 8, dtype=UINT8)), "scale must have shape [4, 8, 2], but got [8, 8]"),
    (lambda: mx(pertoken_scale_dtype=None), "must both be float8_e8m0fnu, or neither"),
    (lambda: mx(scale_dtype=FP16), "scale_dtype must be float8_e8m0fnu, but got float16"),
    (lambda: mx(group_sizes=[1, 1, 64]), "must be 0 or [1, 1, 32] for MX scales"),
    (lambda: {"x2": ones(32, 4, dtype=UINT8), "x1_dtype": E2M1, "x2_dtype": E2M1},
     "float4 operands need scale_dtype float8_e8m0fnu"),
])  # fmt: skip
def test_bad_small_floats(ascend950, changes, message):
    refuses(changes, message)


SAMPLES = {
    "npu.npu_quant_matmul": lambda: samples.call(
        samples.int8(3, 8), samples.int8(8, 5), samples.single(5)
    ),
}
