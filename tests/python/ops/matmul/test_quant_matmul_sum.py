import samples
import torch
import torch_npu
from exact_operands import hifloat8, microscaled, whole
from float64_checks import assert_rounds
from low_precision import (
    BF16,
    HIF8,
    INT8,
    NZ,
    call,
)
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, int8, on_950, single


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


@refusals(("name", "changes", "message"), [
    ("quant_matmul_reduce_sum", lambda: {"x2": int8(2, 8, 5)}, OfValues("x2 only supports NZ")),
    ("quant_matmul_reduce_sum", lambda: {"x1_scale": single(3)}, "must have shape [2, 3]"),
    ("add_quant_matmul_", lambda: {"self": single(5, 3)}, "self must have shape [3, 5]"),
    ("add_quant_matmul_", lambda: {"x1_scale": None}, "x1_scale must be a tensor"),
])  # fmt: skip
def test_bad_input(ascend950, name, changes, message):
    name = f"npu.npu_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)


@on_950
def accumulation_sample():
    operands = single(3, 5), hifloat8(3, 8)[0].npu(), hifloat8(8, 5)[0].npu(), single(1)
    return samples.call(*operands, x1_scale=single(1), x1_dtype=HIF8, x2_dtype=HIF8)


SAMPLES = {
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
}
