import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from refusals import assert_refuses, refusals
from samples import arguments_of, call, half, trained
from serving_reference import (
    normal,
    npu,
)


@every_float
def test_scaled_masked_softmax(tier, dtype):
    x, mask = normal(2, 3, 32, 64, dtype=dtype), torch.rand(2, 1, 32, 64) < 0.5
    mask[0, 0, 0] = True
    check_with_gradients(
        lambda x: torch_npu.npu_scaled_masked_softmax(x, mask.npu(), 0.7),
        lambda x: torch.where(mask, -10000, x * 0.7).softmax(-1),
        x,
    )
    y, dy = x.softmax(-1), torch.randn_like(x)
    exact = 0.7 * ~mask * y.double() * (dy - (dy * y.double()).sum(-1, keepdim=True))
    assert_rounds(
        torch_npu.npu_scaled_masked_softmax_backward(*npu((dy, y, mask)), 0.7, False), exact
    )


@every_float
def test_masked_softmax_with_rel_pos_bias(dtype):
    x, mask, bias = (normal(*shape, 5, 7, dtype=dtype) for shape in [(2, 3, 4), (3,), (4,)])
    exact = (x.double() * 0.5 + mask[:, None] + bias).softmax(-1)
    for shape in (x.shape, (6, 4, 5, 7)):
        assert_rounds(
            torch_npu.npu_masked_softmax_with_rel_pos_bias(*npu((x.view(shape), mask, bias)), 0.5),
            exact.view(shape),
        )


def test_attn_softmax_and_its_gradient_in_place():
    scores, values, dy = torch.randn(2, 5, 7), torch.randn(2, 7, 3), torch.randn(2, 5, 3)
    ours, exact = scores.npu(), scores.double().requires_grad_()
    assert torch_npu.npu_attn_softmax_(ours) is ours
    assert_rounds(ours, exact.softmax(-1))
    torch_npu.npu_attn_softmax_backward_(ours, dy.npu(), values.npu())
    (exact.softmax(-1) @ values.double()).backward(dy.double())
    assert_rounds(ours, exact.grad)


SAMPLES = {
    "npu.npu_scaled_masked_softmax": lambda: call(trained(half(2, 1, 32, 32)), half(32, 32) > 0),
    "npu.npu_scaled_masked_softmax_backward": lambda: call(
        half(2, 1, 32, 32), half(2, 1, 32, 32), half(32, 32) > 0, 0.5, False
    ),
    "npu.npu_masked_softmax_with_rel_pos_bias": lambda: call(
        half(4, 2, 3, 3), half(2, 3, 3), half(2, 3, 3)
    ),
    "npu.npu_attn_softmax_": lambda: call(half(3, 4)),
    "npu.npu_attn_softmax_backward_": lambda: call(half(3, 4), half(3, 2), half(4, 2)),
}


@refusals(("name", "changes", "message"), [
    ("npu.npu_scaled_masked_softmax", {"x": normal(2, 1, 32, 40)}, "multiples of 32"),
    ("npu.npu_masked_softmax_with_rel_pos_bias", {"x": normal(3, 2, 3, 3)}, "the 2 windows"),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
