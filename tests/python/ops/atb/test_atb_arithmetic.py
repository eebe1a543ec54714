import pytest
import torch
import torch_npu
from refusals import assert_refuses, refusals
from samples import arguments_of, call, half, int8, int32, single
from serving_reference import (
    FP16,
    assert_near,
    every_half,
    normal,
    npu,
)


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


SAMPLES = {
    "atb._npu_matmul_add_fp32": lambda: call(half(2, 3), half(2, 4), single(3, 4)),
    "atb._npu_quantize_per_tensor": lambda: call(half(2, 3), half(3), int8(3), int8(2, 3)),
    "atb._npu_group_topk": lambda: call(half(2, 6), 1, 3),
}


@refusals(("name", "changes", "message"), [
    ("atb._npu_matmul_add_fp32", {"C": normal(3, 4)}, "C must be float32"),
    ("atb._npu_quantize_per_tensor", {"scale": normal(2)}, "the last dimensions of x"),
    ("atb._npu_group_topk", {"k": 4}, "from 1 to 3, but got 4"),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
