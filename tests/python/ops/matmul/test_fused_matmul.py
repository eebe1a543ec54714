import pytest
import samples
import torch
import torch_npu
from exact_operands import whole
from float64_checks import assert_rounds
from low_precision import (
    FP16,
    FP32,
    NEEDS_950,
    call,
)
from refusals import assert_refuses, refusals
from samples import arguments_of, half, on_950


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


def test_it_needs_a_950():
    name = "npu.npu_fused_matmul"
    assert_refuses(name, arguments_of(name, SAMPLES[name]), NEEDS_950)


@refusals(("changes", "message"), [
    (lambda: {"x3": None}, "x3 must be a tensor"),
    (lambda: {"fused_op_type": ""}, "x3 must be None"),
    (lambda: {"x2": half(7, 5)}, "The k of x1 and x2 should be equal"),
])  # fmt: skip
def test_bad_input(ascend950, changes, message):
    name = "npu.npu_fused_matmul"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)


SAMPLES = {
    "npu.npu_fused_matmul": on_950(
        lambda: samples.call(half(3, 8), half(8, 5), x3=half(3, 5), fused_op_type="add")
    ),
}
