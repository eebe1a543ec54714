import pytest
import samples
import torch
import torch_npu
from exact_operands import hifloat8, microscaled, whole
from float64_checks import assert_encodes, assert_rounds
from float_products import check, every_dtype, random
from low_precision import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    HIF8,
    NZ,
    call,
    ones,
    words_of,
)
from refusals import assert_refuses, refusals
from samples import on_950, single


@every_dtype
@pytest.mark.parametrize("form", ["plain", "rows first", "transposed weight", "nz"])
def test_transpose_batchmatmul(tier, dtype, form):
    for batch, m, k, n in [(1, 1, 16, 16), (5, 3, 48, 80), (3, 41, 528, 48)]:
        a, b = random(batch, m, k, dtype=dtype), random(batch, k, n, dtype=dtype)
        x1, x2, options = a.npu(), b.npu(), {}
        if form == "rows first":
            x1, options = x1.transpose(0, 1).contiguous(), {"perm_x1": [1, 0, 2]}
        elif form == "transposed weight":
            x2, options = x2.mT.contiguous(), {"perm_x2": [0, 2, 1], "perm_y": [1, 0, 2]}
        elif form == "nz":
            x2 = torch_npu.npu_format_cast(x2, NZ)
        out = torch_npu.npu_transpose_batchmatmul(x1, x2, **options)
        assert out.is_contiguous()
        check(out, (a.double() @ b.double()).transpose(0, 1), dtype)


@pytest.mark.parametrize("parts", [2, 3, 4])
def test_batch_split_factor(parts):
    a, b = torch.randn(6, 5, 32), torch.randn(6, 32, 16)
    out = torch_npu.npu_transpose_batchmatmul(a.npu(), b.npu(), batch_split_factor=parts)
    rows = (a.double() @ b.double()).transpose(0, 1).reshape(5, parts, -1)
    check(out, rows.transpose(0, 1), torch.float32)


def test_a_packed_scale_gives_int8():
    a, b = torch.randint(-9, 9, (2, 7, 16)).half(), torch.randint(-9, 9, (2, 16, 32)).half()
    scale, offset = torch.randint(1, 16, (64,)) / 8, torch.randint(-20, 20, (64,))
    # The low 13 bits of the scale must be ignored.
    words = (scale.view(torch.int32).long() | 0x1FFF) | (offset & 0x1FF) << 37
    out = torch_npu.npu_transpose_batchmatmul(a.npu(), b.npu(), scale=words.npu())
    sums = (a.double() @ b.double()).transpose(0, 1).reshape(7, 1, 64)
    assert torch.equal(out.cpu(), (sums * scale + offset).trunc().clamp(-128, 127).to(torch.int8))


@refusals(
    ("shapes", "options", "message"),
    [
        ([(2, 3, 16), (2, 16, 16)], {"perm_x1": [1, 1, 2]}, "perm_x1 should be [0, 1, 2] or"),
        ([(2, 3, 16), (2, 16, 16)], {"perm_x2": [1, 0, 2]}, "perm_x2 should be"),
        ([(2, 3, 16), (2, 16, 16)], {"perm_y": [0, 1, 2]}, "perm_y should be [1, 0, 2], but got"),
        ([(2, 3, 16), (2, 16, 16)], {"bias": torch.ones(16)}, "The bias is not supported"),
        ([(2, 3, 16), (2, 16, 16)], {"batch_split_factor": 3}, "divide B = 2 or N = 16"),
        ([(2, 3, 16), (2, 16, 16)], {"batch_split_factor": 0}, "must be positive"),
        ([(3, 16), (2, 16, 16)], {}, "input must have 3 dimensions"),
        ([(2, 3, 16), (1, 16, 16)], {}, "weight must have shape [2, 16, 16], but got [1, 16, 16]"),
        ([(2, 3, 24), (2, 24, 16)], {}, "multiples of 16, but got K = 24 and N = 16"),
        ([(1, 64, 1024), (64, 1024, 16)], {"perm_x1": [1, 0, 2]}, "1 to 65535, but got 65536"),
    ],
)
def test_bad_input(shapes, options, message):
    operands = {"input": ones(*shapes[0]), "weight": ones(*shapes[1])}
    assert_refuses("npu_transpose_batchmatmul", operands | options, message)


def test_bad_dtypes():
    x = torch.ones(1, 16, 16).npu()
    for (x1, x2), message in [
        ((x.long(), x), "input's type supported for float16, float32 and bfloat16"),
        ((x, x.long()), "weight's type supported for float16, float32 and bfloat16"),
        ((x.bfloat16(), x.half()), "weight must be bfloat16, but got float16"),
    ]:
        assert_refuses("npu_transpose_batchmatmul", {"input": x1, "weight": x2}, message)


def test_transpose_quant_batchmatmul(ascend950):
    operator = torch_npu.npu_transpose_quant_batchmatmul
    x1, x2, rows, columns = whole(3, 2, 512), whole(2, 512, 128), torch.rand(3), torch.rand(128)
    y = call(operator, x1.to(E5M2), x2.to(E4M3), BF16, x1_scale=rows, x2_scale=columns)
    assert_rounds(
        y, torch.einsum("mbk,bkn,m,n->mbn", *(t.double() for t in (x1, x2, rows, columns)))
    )

    x1, scale1, left = microscaled(3, 2, 128, axis=-1)
    x2, scale2, right = microscaled(2, 7, 128, axis=-1)
    y = call(operator, x1, x2, FP16, x1_scale=scale1, x2_scale=scale2, perm_x2=[0, 2, 1])
    assert_rounds(y, torch.einsum("mbk,bnk->mbn", left, right))

    (x1, left), (x2, right), columns = hifloat8(3, 2, 19), hifloat8(2, 19, 7), 2 ** whole(7)
    y = call(operator, x1, x2, HIF8, x2_scale=words_of(columns), x1_dtype=HIF8, x2_dtype=HIF8)
    assert_encodes(y, torch.einsum("mbk,bkn->mbn", left, right) * columns, HIF8)


def test_bad_small_floats(ascend950):
    stacks = {"x1": ones(3, 2, 4, dtype=E4M3), "x2": ones(2, 4, 5, dtype=E4M3), "dtype": 5}
    stacks |= {"x1_scale": ones(3), "x2_scale": ones(5)}
    assert_refuses("npu_transpose_quant_batchmatmul", stacks, "need k = 512")
    stacks["perm_y"] = [0, 1, 2]
    assert_refuses("npu_transpose_quant_batchmatmul", stacks, "perm_y should be [1, 0, 2]")


@on_950
def transposed_sample():
    operands = hifloat8(3, 2, 8)[0].npu(), hifloat8(2, 8, 5)[0].npu()
    return samples.call(*operands, 5, x2_scale=single(5), x1_dtype=HIF8, x2_dtype=HIF8)


SAMPLES = {
    "npu.npu_transpose_batchmatmul": lambda: samples.call(
        samples.half(2, 3, 16), samples.half(2, 16, 32)
    ),
    "npu.npu_transpose_quant_batchmatmul": transposed_sample,
}
