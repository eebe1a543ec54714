from functools import partial

import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float, swiglu
from low_precision import call, ones
from refusals import assert_refuses, refusals
from samples import arguments_of, half, int32, trained
from torch.autograd import forward_ad


@every_float
def test_swiglu(tier, dtype):
    for shape, dim in [((2,), 0), ((3, 74), -1), ((2, 6, 37), 1), ((4, 3, 5), -3), ((3, 16454), 1)]:
        x = (3 * torch.randn(shape)).to(dtype)
        ours, exact = partial(torch_npu.npu_swiglu, dim=dim), partial(swiglu, dim=dim)
        check_with_gradients(ours, exact, x, atol=1e-5)


@every_float
def test_extreme_values(tier, dtype):
    x = torch.tensor([0, 100, -100, 6e4, -6e4, torch.inf, -torch.inf, torch.nan] * 9).to(dtype)
    both = torch.cat([x, torch.ones_like(x)])
    assert_rounds(call(torch_npu.npu_swiglu, both), swiglu(both.double()))


def test_small_results_keep_their_relative_accuracy(tier):
    x = torch.cat([torch.linspace(-30, -1, 100), torch.ones(100)])
    assert_rounds(call(torch_npu.npu_swiglu, x), swiglu(x.double()), atol=0)


def test_a_view():
    x = torch.randn(10, 7).T
    assert_rounds(torch_npu.npu_swiglu(x.npu()), swiglu(x.double()))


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


@refusals(("name", "changes", "message"), [
    ("npu_swiglu", lambda: {"self": ones(2, 3)}, "above 0 along dim 1, but got shape [2, 3]"),
    ("npu_swiglu", lambda: {"self": ones(0, 4)}, "self must not be empty"),
    ("npu_swiglu", lambda: {"self": int32(1, 2)}, "float32, float16 or bfloat16"),
    ("npu_swiglu", lambda: {"self": torch.ones(4)}, "Expected NPU tensor"),
    ("npu_swiglu_backward", lambda: {"grad_output": half(3, 8)}, "must have shape [3, 4]"),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


def test_a_dim_out_of_range_is_an_index_error():
    assert_refuses("npu_swiglu", {"self": ones(4), "dim": 1}, "from -1 to 0, but got 1", IndexError)


SAMPLES = {
    "npu.npu_swiglu": lambda: samples.call(trained(half(3, 8))),
    "npu.npu_swiglu_backward": lambda: samples.call(half(3, 4), half(3, 8)),
}
