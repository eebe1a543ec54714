from functools import partial

import pytest
import samples
import torch
import torch.nn.functional as F
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float, swiglu
from low_precision import BF16, FP16, INT32, assert_refuses, call, ones
from torch.autograd import forward_ad

CURVES = {
    "erf": (torch_npu.npu_gelu, F.gelu),
    "tanh": (partial(torch_npu.npu_gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    "fast": (torch_npu.npu_fast_gelu, lambda x: x * torch.sigmoid(1.702 * x)),
}


@every_float
def test_swiglu(tier, dtype):
    for shape, dim in [((2,), 0), ((3, 74), -1), ((2, 6, 37), 1), ((4, 3, 5), -3), ((3, 16454), 1)]:
        x = (3 * torch.randn(shape)).to(dtype)
        ours, exact = partial(torch_npu.npu_swiglu, dim=dim), partial(swiglu, dim=dim)
        check_with_gradients(ours, exact, x, atol=1e-5)


@every_float
@pytest.mark.parametrize("curve", CURVES)
def test_gelus(tier, dtype, curve):
    for x in (
        torch.tensor(0.7),
        torch.randn(0, 3),
        torch.randn(37, 3).T,
        torch.linspace(-9, 9, 20011),
    ):
        check_with_gradients(*CURVES[curve], x.to(dtype))


@every_float
def test_extreme_values(tier, dtype):
    x = torch.tensor([0, 100, -100, 6e4, -6e4, torch.inf, -torch.inf, torch.nan] * 9).to(dtype)
    for ours, exact in CURVES.values():
        assert_rounds(call(ours, x), exact(x.double()))
    both = torch.cat([x, torch.ones_like(x)])
    assert_rounds(call(torch_npu.npu_swiglu, both), swiglu(both.double()))


def test_small_results_keep_their_relative_accuracy(tier):
    x = torch.cat([torch.linspace(-30, -1, 100), torch.ones(100)])
    assert_rounds(call(torch_npu.npu_swiglu, x), swiglu(x.double()), atol=0)


def test_views_aliases_and_a_broadcast_gradient():
    x = torch.randn(10, 7).T
    assert_rounds(torch_npu.npu_swiglu(x.npu()), swiglu(x.double()))
    check_with_gradients(torch_npu.fast_gelu, CURVES["fast"][1], x)
    dy = torch.randn(10).half()
    exact = torch.ops.aten.gelu_backward(dy.double(), x.double())
    assert_rounds(call(torch.ops.npu.npu_gelu_backward, dy, x), exact)


def test_autograd_keeps_its_guarantees():
    x = ones(2, 4).requires_grad_()
    y = torch_npu.npu_swiglu(x)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()
    middle = x * 2
    y = torch_npu.npu_gelu(middle)
    middle += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with torch.no_grad():
        assert not torch_npu.npu_swiglu(x).requires_grad
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch_npu.npu_swiglu(forward_ad.make_dual(ones(4), ones(4)))


def test_bad_input():
    for name, arguments, message in [
        ("npu_swiglu", {"self": ones(2, 3)}, "even size along dim -1, but got shape [2, 3]"),
        ("npu_swiglu", {"self": ones(0, 4)}, "self must not be empty"),
        ("npu_swiglu", {"self": ones(4, dtype=INT32)}, "float16, bfloat16 or float32"),
        ("npu_swiglu", {"self": torch.ones(4)}, "Expected NPU tensor"),
        ("npu_swiglu_backward", {"grad_output": ones(4), "self": ones(4)}, "must have shape [2]"),
        ("npu_gelu", {"self": ones(4), "approximate": "erf"}, "must be either none or tanh"),
        ("npu_fast_gelu", {"self": ones(*[1] * 9)}, "0 to 8 dimensions"),
        (
            "npu_fast_gelu_backward",
            {"grad": ones(4, dtype=FP16), "self": ones(4, dtype=BF16)},
            "grad, like self, must be bfloat16",
        ),
    ]:
        assert_refuses(name, arguments, message)
    assert_refuses("npu_swiglu", {"self": ones(4), "dim": 1}, "from -1 to 0, but got 1", IndexError)


def test_compiled_autograd_tells_calls_with_other_arguments_apart():
    gamma = torch.randn(4).npu()
    for form in ("none", "tanh"):
        x = torch.randn(3, 8).npu().requires_grad_()
        y = torch_npu.npu_swiglu(torch_npu.npu_gelu(x, approximate=form))
        loss = torch_npu.npu_rms_norm(y, gamma)[0].sum()
        (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        assert torch.equal(x.grad, expected)


SAMPLES = {
    "npu.npu_swiglu": lambda: samples.call(samples.trained(samples.half(3, 8))),
    "npu.npu_swiglu_backward": lambda: samples.call(samples.half(3, 4), samples.half(3, 8)),
    "npu.npu_gelu": lambda: samples.call(samples.trained(samples.half(3, 8)), approximate="tanh"),
    "npu.npu_gelu_backward": lambda: samples.call(samples.half(3, 8), samples.half(3, 8)),
    "npu.fast_gelu": lambda: samples.call(samples.trained(samples.half(3, 8))),
    "npu.npu_fast_gelu": lambda: samples.call(samples.trained(samples.half(3, 8))),
    "npu.npu_fast_gelu_backward": lambda: samples.call(samples.half(3, 8), samples.half(3, 8)),
}
