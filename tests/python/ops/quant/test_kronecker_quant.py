import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_encodes, assert_microscales, assert_rounds
from low_precision import E2M1, INT4, call
from refusals import assert_refuses, refusals
from samples import arguments_of, half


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


@refusals(("changes", "message"), [
    (lambda: {"clip_ratio": 0.0}, "clip_ratio must be above 0"),
    (lambda: {"kronecker_p1": half(8, 8)}, "kronecker_p1 must have shape"),
    (lambda: {"clip_ratio": 0.5, "dst_dtype": E2M1}, "with float4 is not implemented"),
])  # fmt: skip
def test_bad_input(ascend950, changes, message):
    good = arguments_of("npu_kronecker_quant", SAMPLES["npu.npu_kronecker_quant"])
    assert_refuses("npu_kronecker_quant", good | changes(), message)


SAMPLES = {
    "npu.npu_kronecker_quant": lambda: samples.call(half(3, 2, 8), half(2, 2), half(8, 8)),
}
