import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_encodes, assert_microscales, assert_rounds
from low_precision import BF16, E2M1, E5M2, FP16, FP32, INT4, INT8, NEEDS_950, call, ones
from norm_reference import assert_all_round, randoms, rms_norm
from refusals import assert_refuses, refusals
from samples import arguments_of, half, on_950, single, trained


@pytest.mark.parametrize("code", [INT8, INT4], ids=str)
def test_rms_norm_quant(tier, code):
    x, gamma, beta = randoms(FP16, (5, 72), (1, 72), (1, 72))
    scale, offset = torch.tensor([0.25]).half(), torch.tensor([-2], dtype=INT8)
    codes = call(torch_npu.npu_rms_norm_quant, x, gamma, beta, scale, offset, dst_dtype=code)
    assert_encodes(codes, (rms_norm(x, gamma[0], 1e-6)[0] + beta) * 4 - 2, code)


@pytest.mark.parametrize("divide", [True, False])
def test_rms_norm_quant_v2(ascend950, divide):
    x, gamma, offset = randoms(FP32, (5, 37), 37, 37)
    scale = torch.rand(37) + 0.1
    y, exact_rstd = rms_norm(x, gamma, 1e-6)
    operator = torch_npu.npu_rms_norm_quant_v2
    codes, rstd = call(operator, x, gamma, scale, offset=offset, div_mode=divide, dst_dtype=E5M2)
    assert_encodes(codes, (y / scale if divide else y * scale) + offset, E5M2)
    assert rstd.shape == (0,)
    assert_rounds(operator(trained(x.npu()), gamma.npu(), scale.npu())[1], exact_rstd)


def test_rms_norms_to_mx(ascend950):
    x1, x2, gamma, beta = randoms(BF16, (5, 70), (5, 70), 70, 70)
    codes, scales, _ = call(torch_npu.npu_rms_norm_dynamic_mx_quant, x1, gamma.float())
    assert_microscales(codes, scales, rms_norm(x1, gamma, 1e-6)[0], E2M1)
    codes, total, scales, rstd = torch_npu.npu_add_rms_norm_dynamic_mx_quant(
        trained(x1.npu()), trained(x2.npu()), gamma.npu(), beta=beta.npu(), dst_type=E5M2
    )
    y, exact_rstd = rms_norm(x1.double() + x2, gamma, 1e-6)
    assert_microscales(codes.detach(), scales, y + beta, E5M2)
    assert_all_round((total, rstd), (x1.double() + x2, exact_rstd))


@refusals(("name", "changes", "message"), [
    ("npu_rms_norm_quant", lambda: {"x": ones(3, 8)}, "x must be float16 or bfloat16"),
    ("npu_rms_norm_quant_v2", dict, NEEDS_950),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


SAMPLES = {
    "npu.npu_rms_norm_quant": lambda: samples.call(
        half(3, 8), half(8), half(8), single(1).half(), samples.int8(1)
    ),
    "npu.npu_rms_norm_quant_v2": on_950(lambda: samples.call(half(3, 8), half(8), single(8))),
    "npu.npu_rms_norm_dynamic_mx_quant": on_950(lambda: samples.call(half(3, 8), half(8))),
    "npu.npu_add_rms_norm_dynamic_mx_quant": on_950(
        lambda: samples.call(half(3, 8), half(3, 8), half(8))
    ),
}
