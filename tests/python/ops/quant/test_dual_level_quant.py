import samples
import torch
import torch_npu
from float64_checks import assert_microscales, assert_rounds
from low_precision import (
    E2M1,
    NZ,
    block_magnitudes,
    call,
    decoded,
    per_element,
    powers_of_two,
    wide_ranging,
)
from samples import half, on_950


def test_dual_level_quant_and_matmul(ascend950):
    operands = wide_ranging(5, 600), wide_ranging(7, 600)
    operands[0][1, :512] = 0
    parts, values = [], []
    for x in operands:
        codes, outer, inner = call(torch_npu.npu_dynamic_dual_level_mx_quant, x)
        assert_rounds(outer, block_magnitudes(x.double(), (1, 512)) / 6)
        level0 = per_element(outer, x.shape, (1, 512))
        assert_microscales(codes, inner, (x / level0).nan_to_num().to(x.dtype).double(), E2M1)
        small = per_element(powers_of_two(inner.flatten(1)), x.shape, (1, 32))
        values.append(decoded(codes, E2M1) * small * level0)
        parts.append([t.npu() for t in (codes, outer, inner)])
    (x1, outer1, inner1), (x2, outer2, inner2) = parts
    x2, bias = torch_npu.npu_format_cast(x2, NZ), torch.randn(7)
    y = torch_npu.npu_dual_level_quant_matmul(
        x1, x2, outer1, outer2.T, inner1, inner2, bias=bias.npu()
    )
    bound = (values[0].abs() @ values[1].abs().T).max().item() * 1e-6
    assert_rounds(y, values[0] @ values[1].T + bias, atol=bound)


def dual_level_sample():
    codes, outer, inner = torch_npu.npu_dynamic_dual_level_mx_quant(half(3, 64))
    weight = torch_npu.npu_format_cast(codes, NZ)
    return samples.call(codes, weight, outer, outer.T.clone(), inner, inner.clone())


SAMPLES = {
    "npu.npu_dynamic_dual_level_mx_quant": on_950(lambda: samples.call(half(3, 40))),
    "npu.npu_dual_level_quant_matmul": samples.hiding(
        "the format of x2", on_950(dual_level_sample)
    ),
}
