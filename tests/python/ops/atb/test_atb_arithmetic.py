"""The fused softmaxes, rows chosen by index, and the ATB library's small operators."""

import pytest
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from samples import call, half, int8, int32, single, trained
from serving_reference import (
    FP16,
    assert_near,
    check_refusal,
    every_half,
    ints,
    normal,
    npu,
    refusal_rows,
)


@every_float
def test_scaled_masked_softmax(dtype):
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


@every_half
@pytest.mark.parametrize("batch", [(), (2,)])
def test_matmul_add_fp32(batch, dtype, tier):
    x, weight, sums = (
        normal(*batch, 37, 19, dtype=dtype),
        normal(*batch, 37, 21, dtype=dtype),
        torch.randn(*batch, 19, 21),
    )
    ours = sums.npu()
    torch_npu._npu_matmul_add_fp32(x.npu(), weight.npu(), ours)
    assert_near(ours, sums + x.double().mT @ weight.double(), 2)


def test_quantize_per_tensor():
    x, y = torch.tensor([[0.25, 0.75, -99], [1.25, 200, 3]], dtype=FP16), int8(2, 3)
    torch_npu._npu_quantize_per_tensor(
        x.npu(), half(1).fill_(0.5), int32(1, 0, -3).to(torch.int8), y
    )
    assert y.tolist() == [[1, 2, -128], [3, 127, 3]]


@pytest.mark.parametrize(("n", "expected"), [(1, [9, 1, 0, 0, 0, 0]), (2, [0, 0, 0, 0, 5, 6])])
def test_group_topk(n, expected):
    scores = int32([9, 1, 2, 3, 5, 6]).half()
    torch_npu._npu_group_topk(scores, k=1, group_num=3, n=n)
    assert scores.tolist() == [expected]


def test_gather_sparse_index():
    x, index = torch.randn(4, 3), ints([3, 0], [3, 1])
    check_with_gradients(
        lambda x: torch_npu.npu_gather_sparse_index(x, index.npu()), lambda x: x[index], x
    )
    gradient = torch_npu.npu_gather_sparse_index_backward(
        torch.ones(2, 2, 3).npu(), [4, 3], index.npu()
    )
    assert gradient.tolist() == [[count] * 3 for count in (1, 1, 0, 2)]


@pytest.mark.parametrize("low_rank", [False, True])
def test_batch_gather_matmul(low_rank):
    y, x, indices = normal(4, 40), normal(4, 32), ints(2, -1, 0, 2)
    a, b = normal(3, 2, 16, 32) if low_rank else None, normal(3, 2, 16, 16 if low_rank else 32)
    ours, exact = y.npu(), y.double()
    assert torch_npu.npu_batch_gather_matmul(ours, *npu((x, b, indices, a)), 1, 0.1, 8, 16) is ours
    for i in (0, 2, 3):
        inner = a[indices[i], 1].double() @ x[i].double() if low_rank else x[i].double()
        exact[i, 8:24] += 0.1 * b[indices[i], 1].double() @ inner
    assert_near(ours, exact, 1)


def lora():
    return call(half(2, 16), half(2, 16), half(2, 1, 16, 16), int32(1, 0))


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
    "atb._npu_matmul_add_fp32": lambda: call(half(2, 3), half(2, 4), single(3, 4)),
    "atb._npu_quantize_per_tensor": lambda: call(half(2, 3), half(3), int8(3), int8(2, 3)),
    "atb._npu_group_topk": lambda: call(half(2, 6), 1, 3),
    "npu.npu_gather_sparse_index": lambda: call(trained(half(3, 4)), int32([2, 0])),
    "npu.npu_gather_sparse_index_backward": lambda: call(half(2, 4), [3, 4], int32(2, 0)),
    "npu.npu_batch_gather_matmul": lora,
    "npu.npu_batch_gather_matmul_": lora,
}


@refusal_rows([
    ("npu.npu_scaled_masked_softmax", {"x": normal(2, 1, 32, 40)}, "multiples of 32"),
    ("npu.npu_masked_softmax_with_rel_pos_bias", {"x": normal(3, 2, 3, 3)}, "the 2 windows"),
    ("atb._npu_matmul_add_fp32", {"C": normal(3, 4)}, "C must be float32"),
    ("atb._npu_quantize_per_tensor", {"scale": normal(2)}, "the last dimensions of x"),
    ("atb._npu_group_topk", {"k": 4}, "from 1 to 3, but got 4"),
    ("npu.npu_gather_sparse_index", {"index": ints(3)}, "from 0 to 2, but got 3"),
    ("npu.npu_batch_gather_matmul_", {"indices": ints(0, 2)}, "from -1 to 1, but got 2"),
])  # fmt: skip
def test_refusals(name, changes, message):
    check_refusal(SAMPLES, name, changes, message)
