import itertools

import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_encodes, assert_rounds
from low_precision import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    HIF8,
    INT8,
    INT32,
    NEEDS_950,
    NZ,
    UINT8,
    VALUES,
    assert_refuses,
    call,
    ones,
    paired,
    per_element,
    powers_of_two,
    words_of,
)
from samples import half, int8, on_950, single


def whole(*shape, dtype=FP32, most=3):
    """Small integers, whose products no dtype rounds."""
    return torch.randint(-most, most + 1, shape).to(dtype)


@pytest.mark.parametrize("step", ["", "add", "mul", "gelu_erf", "gelu_tanh", "16cast32"])
@pytest.mark.parametrize("with_bias", [False, True])
def test_fused_matmul(ascend950, step, with_bias):
    x1, x2, bias = whole(2, 5, 19, dtype=FP16) / 8, whole(19, 11, dtype=FP16), whole(11)
    x3 = torch.randn(2, 5, 11).half() if step in ("add", "mul") else None
    y = call(
        torch_npu.npu_fused_matmul,
        x1,
        x2,
        bias=bias if with_bias else None,
        x3=x3,
        fused_op_type=step,
    )
    exact = x1.double() @ x2.double() + bias * with_bias
    if x3 is not None:
        exact = exact + x3 if step == "add" else exact * x3
    elif step.startswith("gelu"):
        exact = torch.nn.functional.gelu(exact, approximate="tanh" if "tanh" in step else "none")
    assert y.dtype == (FP32 if step == "16cast32" else FP16)
    assert_rounds(y, exact)


def test_quant_matmul_reduce_sum(tier):
    x1, x2 = whole(3, 5, 37, dtype=INT8, most=127), whole(3, 37, 19, dtype=INT8, most=127)
    rows, columns = torch.rand(3, 5), torch.rand(19).to(BF16)
    y = torch_npu.npu_quant_matmul_reduce_sum(
        x1.npu(),
        torch_npu.npu_format_cast(x2.npu(), NZ),
        x1_scale=rows.npu(),
        x2_scale=columns.npu(),
    )
    exact = torch.einsum("bmk,bkn,bm,n->mn", *(t.double() for t in (x1, x2, rows, columns)))
    assert_rounds(y, exact, atol=0.02)


def microscaled(*shape, axis):
    """Codes, their E8M0 scales in upstream's layout, and the values."""
    block = (1, 32) if axis == -1 else (32, 1)
    blocks = (*shape[:-2], shape[-2] // block[0], shape[-1] // block[1])
    codes, exponents = whole(*shape), torch.randint(125, 129, blocks, dtype=UINT8)
    values = codes * per_element(powers_of_two(exponents), shape, block)
    return codes.to(E4M3), paired(exponents, axis).view(torch.float8_e8m0fnu), values


def hifloat8(*shape):
    codes = torch.randint(8, 32, shape, dtype=UINT8)
    return codes, VALUES[HIF8][codes.long()]


def test_add_quant_matmul(ascend950):
    (x1, scale1, left), (x2, scale2, right) = (microscaled(128, n, axis=-2) for n in (5, 7))
    total = torch.randn(5, 7)
    target = total.npu()
    result = torch_npu.npu_add_quant_matmul_(
        target, x1.npu().T, x2.npu(), scale2.npu(), x1_scale=scale1.npu().transpose(0, 1)
    )
    assert result is target
    assert_rounds(target, total + left.T @ right)

    (x1, left), (x2, right) = hifloat8(5, 19), hifloat8(19, 7)
    options = {"x1_scale": torch.tensor([0.3]), "x1_dtype": HIF8, "x2_dtype": HIF8}
    y = call(torch_npu.npu_add_quant_matmul, total, x1, x2, torch.tensor([0.7]), **options)
    assert_rounds(y, total + left @ right * 0.21)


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


def test_quant_conv2d(tier):
    x, weight = whole(2, 4, 7, 9, dtype=INT8, most=127), whole(6, 2, 3, 2, dtype=INT8, most=127)
    bias, scale = whole(6, dtype=INT32, most=999), 2 ** whole(6) / 64
    options = {"strides": [2, 1], "pads": [1, 0], "dilations": [1, 3], "groups": 2, "bias": bias}
    y = call(torch_npu.npu_quant_conv2d, x, weight, words_of(scale), output_dtype=FP16, **options)
    padded, exact = torch.nn.functional.pad(x.double(), (0, 0, 1, 1)), torch.zeros(2, 6, 4, 6)
    for c, i, j in itertools.product(range(6), range(4), range(6)):
        window = padded[:, c // 3 * 2 :, 2 * i :, j::3][:, :2, :3, :2]
        exact[:, c, i, j] = ((window * weight[c]).sum((1, 2, 3)) + bias[c]) * scale[c]
    assert_rounds(y, exact.double())


def test_bad_input(request):
    operands = {"x1": half(2, 3), "x2": half(3, 4)}
    assert_refuses("npu_fused_matmul", operands, NEEDS_950)
    stacks = {"x1": int8(2, 3, 4), "x2": int8(2, 4, 5)}
    assert_refuses("npu_quant_matmul_reduce_sum", stacks, "x2 only supports NZ format")
    conv = {"input": int8(1, 1, 2, 2), "weight": int8(1, 1, 3, 3), "scale": words_of(ones(1))}
    assert_refuses("npu_quant_conv2d", conv | {"output_dtype": 5}, "weight must fit")
    request.getfixturevalue("ascend950")
    assert_refuses("npu_fused_matmul", operands | {"fused_op_type": "add"}, "x3 must be a tensor")
    stacks = {"x1": ones(3, 2, 4, dtype=E4M3), "x2": ones(2, 4, 5, dtype=E4M3), "dtype": 5}
    stacks |= {"x1_scale": ones(3), "x2_scale": ones(5)}
    assert_refuses("npu_transpose_quant_batchmatmul", stacks, "need k = 512")
    assert_refuses("npu_transpose_quant_batchmatmul", stacks | {"perm_y": [0, 1, 2]}, "perm_y must")


def small_floats(*shape):
    return hifloat8(*shape)[0].npu()


@on_950
def accumulation_sample():
    operands = single(3, 5), small_floats(3, 8), small_floats(8, 5), single(1)
    return samples.call(*operands, x1_scale=single(1), x1_dtype=HIF8, x2_dtype=HIF8)


@on_950
def transposed_sample():
    operands = small_floats(3, 2, 8), small_floats(2, 8, 5)
    return samples.call(*operands, 5, x2_scale=single(5), x1_dtype=HIF8, x2_dtype=HIF8)


SAMPLES = {
    "npu.npu_fused_matmul": on_950(
        lambda: samples.call(half(3, 8), half(8, 5), x3=half(3, 5), fused_op_type="add")
    ),
    "npu.npu_quant_matmul_reduce_sum": samples.hiding(
        "the format of x2",
        lambda: samples.call(
            int8(2, 3, 8),
            torch_npu.npu_format_cast(int8(2, 8, 5), NZ),
            x1_scale=single(2, 3),
            x2_scale=single(5).to(BF16),
        ),
    ),
    "npu.npu_add_quant_matmul": accumulation_sample,
    "npu.npu_add_quant_matmul_": accumulation_sample,
    "npu.npu_transpose_quant_batchmatmul": transposed_sample,
    "npu.npu_quant_conv2d": lambda: samples.call(
        int8(2, 2, 4, 5), int8(3, 2, 2, 2), words_of(single(3)), output_dtype=5
    ),
}
